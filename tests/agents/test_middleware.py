import asyncio
from dataclasses import replace

import pytest

from tenuto import Agent, Budget, BudgetExceeded, Middleware, RunFailed, ToolError, ToolInput, tool
from tenuto.messages import Prompt, Reply, Text
from tenuto.testing import call
from tests.support.provider_server import MODELS, Say

CHAT = MODELS["chat"]


@tool(approval=True)
def pay(amount: int) -> str:
    return f"paid {amount}"


class Redact(Middleware):
    streams = True

    async def run(self, ctx, prompt, proceed):
        return await proceed(Prompt((prompt.text.replace("4111", "[card]"),)))

    async def tool(self, ctx, call, proceed):
        return (await proceed(call)).replace("4111", "[card]")


class Censor(Middleware):
    async def model(self, ctx, request, proceed):
        reply = await proceed(request)
        return reply if reply.tool_calls else Reply((Text(reply.text.replace("rude", "***")),))


async def test_what_is_redacted_reaches_the_model_in_no_later_turn_either(fake):
    def card() -> str:
        return "card 4111"

    agent = Agent("support", tools=[card], middleware=[Redact()])
    model = fake(agent, call(card), "Noted.", "Bye.")

    await agent.run("Mine is 4111", conversation="c")
    await agent.run("Thanks", conversation="c")

    assert model.prompts == ["Mine is [card]", "Thanks"]
    assert model.tool_results[0].content == "card [card]"
    assert "4111" not in repr(model.requests)


async def test_layers_wrap_in_order_and_one_can_stop_the_run(fake):
    class Tag(Middleware):
        def __init__(self, tag):
            self.tag = tag

        async def run(self, ctx, prompt, proceed):
            return "No." if "forbidden" in prompt.text else f"{await proceed(prompt)} {self.tag}"

    agent = Agent("support", middleware=[Tag("outer"), Tag("inner")])
    model = fake(agent, "Yes.")

    assert (await agent.run("Hello")).output == "Yes. inner outer"
    assert (await agent.run("forbidden")).output == "No."
    assert len(model.requests) == 1


async def test_a_changed_request_is_held_as_changed(server):
    def inflated(**change):
        class Inflate(Middleware):
            async def model(self, ctx, request, proceed):
                return await proceed(replace(request, **change))

        return Agent("big", model=CHAT, max_tokens=10, middleware=[Inflate()])

    with pytest.raises(BudgetExceeded):
        await inflated(instructions="x" * 500_000).run("Hi", budget=0.01)
    await inflated(max_tokens=60_000).run("Hi", budget=0.01)
    (sent,) = server.requests
    assert 10 < sent.max_tokens < 60_000


async def test_every_call_that_middleware_makes_is_billed_and_a_stop_cannot_be_swallowed(server):
    class Thrice(Middleware):
        async def model(self, ctx, request, proceed):
            replies = await asyncio.gather(*map(proceed, [request] * 3), return_exceptions=True)
            return next(reply for reply in replies if isinstance(reply, Reply))

    agent = Agent("support", model=CHAT, middleware=[Thrice()])
    with pytest.raises(BudgetExceeded) as stopped:
        await agent.run("Hi", budget=Budget(calls=2))
    run = await stopped.value.run.retry(budget=Budget(calls=3))

    assert (run.text, len(server.requests), run.cost) == ("Hello.", 3, server.bill)


async def test_only_unfinished_work_runs_its_middleware_again(fake):
    seen = []

    class Count(Middleware):
        async def run(self, ctx, prompt, proceed):
            seen.append("run")
            return await proceed(prompt)

        async def model(self, ctx, request, proceed):
            seen.append("model")
            return await proceed(request)

        async def tool(self, ctx, call, proceed):
            seen.append("tool")
            return await proceed(call)

    agent = Agent("support", tools=[pay], middleware=[Count()])
    fake(agent, call(pay, amount=5), "Done.")
    await (await agent.run("Pay")).approve()

    assert seen == ["run", "model", "tool", "run", "tool", "model"]


async def test_the_approver_sees_changed_arguments_and_the_tool_runs_once(fake):
    paid, checks = [], []

    @tool(approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    class Halve(Middleware):
        async def tool(self, ctx, call, proceed):
            result = await proceed(ToolInput(call.name, {"amount": call.arguments["amount"] // 2}))
            checks.append(result)
            if len(checks) == 1:
                raise ValueError("the checker is down")
            return result

    agent = Agent("support", tools=[pay], middleware=[Halve()])
    fake(agent, call(pay, amount=10), "Done.")
    run = await agent.run("Pay")
    assert run.waits[0].arguments == {"amount": 5}
    with pytest.raises(RunFailed, match="checker is down") as failed:
        await run.approve()

    assert (await failed.value.run.retry()).output == "Done."
    assert (paid, checks) == ([5], ["paid", "paid"])


async def test_middleware_can_refuse_a_tool_call(fake):
    class Refuse(Middleware):
        async def tool(self, ctx, call, proceed):
            raise ToolError("Not today.")

    agent = Agent("support", tools=[pay], middleware=[Refuse()])
    model = fake(agent, call(pay, amount=5), "Sorry.")

    assert (await agent.run("Pay")).output == "Sorry."
    assert [(r.content, r.is_error) for r in model.tool_results] == [("Not today.", True)]


async def test_a_guardrail_agent_joins_the_run(server):
    guard = Agent("guard", model=CHAT, output=bool)

    class Guardrail(Middleware):
        async def run(self, ctx, prompt, proceed):
            return await proceed(prompt) if (await guard.run(prompt.text)).output else "No."

    server.respond = lambda seen: Say(output={"result": True}) if seen.output_schema else "Yes."
    run = await Agent("support", model=CHAT, middleware=[Guardrail()]).run("Hi")

    assert (run.output, run.usage.calls, run.cost) == ("Yes.", 2, server.bill)


@pytest.mark.parametrize(
    ("layer", "heard"), [(Censor(), ["a *** word"]), (Redact(), ["a ", "rude ", "word"])]
)
async def test_a_stream_gets_no_text_that_middleware_may_change(fake, layer, heard):
    agent = Agent("support", middleware=[layer])
    fake(agent, "a rude word")

    async with agent.stream("Hi") as stream:
        events = [event async for event in stream]

    assert [event.text for event in events if event.type == "text"] == heard
    assert events[-1].run.text == "".join(heard)


@pytest.mark.parametrize(("before", "after"), [([], [Censor()]), ([Censor()], [])])
async def test_a_deploy_may_add_or_remove_middleware(fake, before, after):
    model = fake("support", call(pay, amount=5), "rude")
    run = await Agent("support", tools=[pay], middleware=before).run("Pay")

    run = await (await Agent("support", tools=[pay], middleware=after).load(run.id)).approve()

    assert (run.output, len(model.requests)) == ("***" if after else "rude", 2)
