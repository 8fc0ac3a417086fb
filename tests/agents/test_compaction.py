"""Histories that outgrow the context window."""

import re
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise

import pytest

from benchmarks import long_job
from tenuto import (
    Agent,
    Attachment,
    Budget,
    Compaction,
    ConfigError,
    Middleware,
    Model,
    Price,
    RunFailed,
    conversations,
    events,
    tool,
)
from tenuto.messages import Prompt, Reasoning, Reply, ToolResult
from tenuto.testing import FakeModel, call
from tests.support.provider_server import MODELS, Ollama, Reject, Say, Window
from tests.support.provider_server.billing import input_tokens

PRICE = Price(input=2, output=10, cached="0.2")
TASK = "Read the whole book."


def page_of(number, size=3000):
    return f"Page {number}. " + "Some words. " * (size // 12) + f"The code is C{number}X."


def is_summary(seen):
    return seen.messages[-1].text.startswith("Summarise")


class Job:
    """A model that reads pages, makes any further calls, and answers with the last result."""

    def __init__(self, pages, *then, size=3000, summary="So far, pages were read."):
        self.calls = [*(("read", {"page": page}) for page in range(pages)), *then]
        self.size, self.summary, self.done, self.summaries = size, summary, 0, 0

    def read(self, page: int) -> str:
        """Read a page."""
        return page_of(page, self.size)

    def __call__(self, seen):
        if is_summary(seen):
            self.summaries += 1
            return self.summary
        assert any(TASK in message.text for message in seen.messages)
        if self.done == len(self.calls):
            return seen.tool_results[-1].content if seen.tool_results else "Done."
        self.done += 1
        return Say(calls=[self.calls[self.done - 1]], reasoning="Let me see.")

    def agent(self, server, format="chat", window=4000, **settings):
        server.respond = self
        model = Model(MODELS[format], price=PRICE, context_window=window)
        settings = {"tools": [self.read], "max_steps": None, "max_tokens": 1000, **settings}
        return Agent("reader", model=model, **settings)


def compactions(run):
    return [node for node in run.tree.children if node.kind == "compaction"]


def finds(text):
    return "read_history", {"search": text}


async def test_a_job_within_its_window_sends_what_it_would_without_compaction(server):
    await Job(5).agent(server, window=100_000).run(TASK)
    sent, server.requests = server.requests, []
    await Job(5).agent(server, window=100_000, compaction=None).run(TASK)

    def without_ids(requests):
        return [re.sub(r"call_\w+", "", str(seen.body)) for seen in requests]

    assert without_ids(sent) == without_ids(server.requests)
    assert {tuple(seen.tools) for seen in sent} == {("read",)}


async def test_old_results_are_cleared_first_and_in_large_steps(server):
    server.window, job = Window(16_000), Job(40)
    run = await job.agent(server, window=16_000).run(TASK)
    assert (run.output, job.summaries, server.overflows) == (page_of(39), 0, 0)
    assert 2 <= len(compactions(run)) <= 4
    edits = [a for a, b in pairwise(server.requests) if a.messages != b.messages[: len(a.messages)]]
    assert len(edits) == len(compactions(run))
    assert [use.result for use in run.tool_results] == [page_of(page) for page in range(40)]


@pytest.mark.parametrize("format", MODELS)
@pytest.mark.parametrize("is_told", [True, False], ids=["known", "unknown"])
async def test_a_long_job_finishes_and_reads_back_its_first_page(server, format, is_told):
    server.window, job = Window(4000), Job(30, finds("c0x"), size=1500)
    run = await job.agent(server, format, 4000 if is_told else None).run(TASK)
    assert 'id="1.1"' in run.output
    assert "The code is C0X." in run.output
    assert job.summaries > 0
    assert server.overflows == (0 if is_told else 1)
    assert sum(node.usage.calls for node in compactions(run)) == job.summaries
    assert "So far" not in run.text
    last = await run.request(run.tree.children[-1].path)
    assert (last.messages[0].text, "So far" in last.messages[1].text) == (TASK, True)


async def test_a_summary_is_asked_for_after_messages_that_were_sent_before(server):
    await Job(30, size=1500).agent(server).run(TASK)
    before, asked = next(pair for pair in pairwise(server.requests) if is_summary(pair[1]))
    assert asked.tools == before.tools
    assert asked.messages[:-2] == before.messages[: len(asked.messages) - 2]


@pytest.mark.parametrize(
    "summary",
    ["", "Long. " * 3000, Say(calls=[("read", {"page": 0})]), Reject(400)],
    ids=["empty", "long", "a call", "refused"],
)
async def test_a_useless_summary_does_not_stop_the_job(server, summary):
    server.window = Window(4000)
    run = await Job(30, finds("C0X"), size=1500, summary=summary).agent(server).run(TASK)
    assert "C0X" in run.output
    assert server.overflows == 0


async def test_another_model_summarises_in_parts_that_fit_its_own_window(server):
    small = FakeModel(lambda request: "In short.", context_window=700, name="small")
    job = Job(30, size=1500)
    run = await job.agent(server, compaction=Compaction(at=0.7, model=small)).run(TASK)
    assert (job.summaries, run.status) == (0, "completed")
    assert "In short." in small.requests[1].messages[0].text
    assert max(input_tokens(seen) for seen in server.requests) <= 0.7 * 4000


@pytest.mark.both_databases
async def test_compactions_are_replayed_after_a_wait_and_not_paid_again(server):
    job = Job(30, ("pay", {}), finds("C0X"), size=1500)
    pay = tool(approval=True, name="pay")(lambda: "Paid.")
    run = await job.agent(server, tools=[job.read, pay]).run(TASK)
    before, summaries = server.requests[-1], job.summaries
    run = await run.approve()
    after = next(seen for seen in server.requests if "Paid." in str(seen.tool_results))
    assert after.messages[: len(before.messages)] == before.messages
    assert (job.summaries, "C0X" in run.output) == (summaries, True)


@pytest.mark.both_databases
async def test_a_job_that_is_killed_pays_for_no_summary_twice(tmp_path):
    outcome = await long_job.play(turns=60, kills=2, window=5000, folder=tmp_path)
    assert (outcome.kills, set(outcome.summaries.values())) == (2, {1})
    assert long_job.FACT in outcome.answer


async def test_a_failed_summary_is_asked_for_again_by_a_retry(server):
    job = Job(30, size=1500, summary=Reject(401))
    with pytest.raises(RunFailed, match="compaction") as failed:
        await job.agent(server).run(TASK)
    job.summary = "Pages were read."
    assert (await failed.value.run.retry()).output == page_of(29, 1500)


async def test_summaries_pass_through_middleware_and_are_not_streamed(server):
    class Redact(Middleware):
        streams = True

        async def model(self, ctx, request, proceed):
            flags.append(request.is_summary)
            return await proceed(replace(request, instructions="Redacted."))

    server.window, flags, job = Window(4000), [], Job(30, size=1500)
    agent = job.agent(server, window=None, middleware=[Redact()])
    async with agent.stream(TASK) as stream:
        seen = [event async for event in stream]
    assert "".join(e.text for e in seen if isinstance(e, events.TextDelta)) == page_of(29, 1500)
    assert sum(flags) == job.summaries > 0
    assert {each.instructions for each in server.requests} == {"Redacted."}


@pytest.mark.parametrize("window", [8000, None])
async def test_a_huge_result_is_previewed_and_can_be_read_by_range(server, window):
    server.window = Window(8000)
    by_range = "read_history", {"id": "1.1", "start": 499_990, "length": 100}
    run = await Job(1, by_range, size=500_000).agent(server, window=window).run(TASK)
    preview = server.requests[-2].tool_results[0].content
    assert (preview[:7], preview[-4:]) == ("Page 0.", "C0X.")
    assert 'read_history(id="1.1")' in preview
    assert run.output.startswith(page_of(0, 500_000)[499_990:])
    assert (server.requests[0].tools, compactions(run)) == (["read"], [])


async def test_many_large_results_of_one_step_share_the_window(server):
    def respond(seen):
        calls = [("read", {"page": page}) for page in range(8)]
        return str(len(seen.tool_results)) if seen.tool_results else Say(calls=calls)

    agent = Job(0).agent(server)
    server.window, server.respond = Window(4000), respond
    assert ((await agent.run(TASK)).output, server.overflows) == ("8", 0)


async def test_long_arguments_and_files_are_left_out_and_can_be_read_back():
    def save(text: str) -> Attachment:
        return Attachment(b"\x89PNG" + text[:9].encode(), "image/png")

    steps = [call(save, text=f"Draft {n}. " + "Words. " * 3000) for n in range(6)]
    back = [call("read_history", search="draft 0"), call("read_history", id="1.2")]
    replies = iter([*steps, *back, "Done."])
    model = FakeModel(lambda r: "In short." if r.is_summary else next(replies), context_window=6000)
    run = await Agent("writer", model=model, tools=[save], max_tokens=8000).run(TASK)
    assert 'id="1.0"' in run.tool_results[-2].result
    assert model.requests[-1].messages[-1].content == (save("Draft 0. "),)


async def test_more_images_than_fit_are_shown_a_few_at_a_time():
    images = [Attachment(bytes([number]), "image/png") for number in range(20)]
    scan = tool(name="scan")(lambda: images)
    rest = call("read_history", id="1.2", skip_files=18)
    model = FakeModel(call(scan), rest, "Done.", context_window=16_000)
    await Agent("a", model=model, tools=[scan]).run(TASK)
    first, last = (request.messages[-1].content for request in model.requests[1:])
    assert (list(first[1:-1]), list(last)) == (images[:2], images[18:])
    assert "18 more files" in first[-1]


async def test_a_steering_message_that_is_too_long_to_keep_whole_is_previewed(server):
    server.window, job = Window(4000), Job(1, ("pay", {}), finds("needle"))
    pay = tool(approval=True, name="pay")(lambda: "Paid.")
    run = await job.agent(server, tools=[job.read, pay]).run(TASK)
    await run.steer("Hay. " * 1900 + "A needle. " + "Hay. " * 1900)
    assert 'id="3.s0"' in (await run.approve()).output


async def test_a_window_that_a_refusal_has_shown_is_known_after_a_wait(server):
    server.window, job = Window(4000), Job(1, ("pay", {}), size=100_000)
    pay = tool(approval=True, name="pay")(lambda: "Paid.")
    run = await job.agent(server, window=None, tools=[job.read, pay]).run(TASK)
    assert ((await run.approve()).output, server.overflows) == ("Paid.", 1)


async def test_bad_reads_are_explained_and_a_tool_of_the_same_name_is_kept(server):
    own = tool(name="read_history")(lambda: "Mine.")
    reads = [("read_history_2", given) for given in ({}, {"id": "9.9"}, {"start": -1})]
    job = Job(1, *reads, ("read_history", {}), size=50_000)
    run = await job.agent(server, tools=[job.read, own]).run(TASK)
    assert [use.is_error for use in run.tool_results] == [False, True, True, True, False]
    assert run.output == "Mine."


@pytest.mark.both_databases
async def test_a_conversation_goes_on_past_its_window_and_keeps_its_summary():
    def reply(request):
        if request.is_summary:
            return "They chatted."
        if (last := request.messages[-1]).kind == "tool_result":
            return last.content
        return call("read_history", search="my code") if "?" in last.text else "Noted. " * 100

    model = FakeModel(reply, context_window=3000)
    agent = Agent("chat", model=model)
    await agent.run("My code is 4711.", conversation="c")
    for number in range(25):
        await agent.run(f"Message {number}. " + "Words. " * 100, conversation="c")
    assert 2 <= sum(request.is_summary for request in model.requests) <= 6
    assert "My code is 4711." in (await agent.run("Which code?", conversation="c")).output
    assert len(await conversations.messages("c")) == 2 * 26 + 4


async def test_a_conversation_that_has_already_overflowed_is_mended(server):
    server.respond = lambda seen: "In short." if is_summary(seen) else "Noted. " * 200
    for _ in range(12):
        await Agent("chat", model=MODELS["chat"]).run("Words. " * 200, conversation="c")
    server.window = Window(2500)
    run = await Agent("chat", model=MODELS["chat"]).run("Hello.", conversation="c")
    assert len(compactions(run)[0].children) > 2
    assert server.overflows == 1


def chatting(summary=lambda request: "They chatted."):
    return FakeModel(lambda r: summary(r) if r.is_summary else "Noted. " * 100, context_window=3000)


async def test_middleware_that_edits_answers_does_not_have_a_summary_paid_again():
    class Footer(Middleware):
        async def run(self, ctx, prompt, proceed):
            return await proceed(prompt) + "Not advice."

    counts = []
    for name, middleware in {"plain": [], "edited": [Footer()]}.items():
        agent = Agent("chat", model=(model := chatting()), middleware=middleware)
        for _ in range(16):
            await agent.run("Words. " * 100, conversation=name)
        counts.append(sum(request.is_summary for request in model.requests))
    assert 0 < counts[1] <= counts[0] + 1


async def test_a_summary_goes_back_no_further_than_history_turns():
    model = chatting(lambda request: " ".join(set(re.findall(r"F\d+", str(request.messages)))))
    agent = Agent("chat", model=model, history_turns=8)
    for number in range(16):
        await agent.run(f"F{number}. " + "Words. " * 100, conversation="c")
    facts = set(re.findall(r"F(\d+)", str(model.requests[-1].messages)))
    assert (min(map(int, facts)), any(r.is_summary for r in model.requests)) == (7, True)


async def test_middleware_that_redacts_by_kind_of_message_is_never_bypassed(server):
    class Redact(Middleware):
        async def model(self, ctx, request, proceed):
            return await proceed(replace(request, messages=tuple(map(clean, request.messages))))

    def clean(message):
        if isinstance(message, Prompt):
            return replace(message, content=(message.text.replace("4711", "?"),))
        if isinstance(message, ToolResult):
            return replace(message, content=re.sub(r"C\d+X", "?", str(message.content)))
        return message

    job = Job(30, finds("my pin"), size=1500)
    other = Compaction(model=MODELS["anthropic"])
    await job.agent(server, middleware=[Redact()], compaction=other).run(f"{TASK} My PIN: 4711.")
    assert (job.summaries > 0, "My PIN: ?" in server.requests[-1].messages[-1].text) == (True, True)

    agent = Job(1, size=200_000).agent(server, window=10**6, middleware=[Redact()])
    await agent.run(TASK, budget=Budget("0.05", when_spent="answer"))
    assert server.requests[-1].tool_results[0].content.endswith("The code is ?.")
    assert not [seen for seen in server.requests if re.search(r"4711|C\d+X", str(seen.messages))]


@pytest.mark.parametrize("size", [10_000, 12_000, 13_000])
async def test_a_reply_that_the_window_cuts_is_not_asked_for_again_without_more_room(server, size):
    job = Job(1, size=100)
    agent = job.agent(server, window=4096, instructions="Rule. " * (size // 6), max_tokens=4000)
    server.window = Window(4096, shared=True)
    server.respond = lambda seen: job(seen) if not job.done or is_summary(seen) else "Word. " * 2000
    run = await agent.run(TASK, budget=Budget(calls=6))
    assert run.limits_reached == {"": "max_tokens"}


async def test_a_model_that_takes_no_tools_goes_without_the_reader(server):
    server.respond = lambda seen: Reject(400) if seen.tools else "Noted. " * 200
    agent = Agent("chat", model=Model(MODELS["chat"], context_window=2000))
    runs = [await agent.run("Words. " * 200, conversation="c") for _ in range(6)]
    assert any(map(compactions, runs))


async def test_results_are_cleared_when_that_lets_a_call_fit_its_budget(server):
    settings = {"format": "anthropic", "window": 1_000_000}
    whole = Job(12, finds("nothing"), size=8000).agent(server, compaction=None, **settings)
    with pytest.raises(RunFailed, match="budget"):
        await whole.run(TASK, budget="0.32")
    run = (
        await Job(12, finds("nothing"), size=8000)
        .agent(server, **settings)
        .run(TASK, budget="0.32")
    )
    assert compactions(run)[0].input["reason"] == "budget"
    assert run.cost <= Decimal("0.32")


async def test_a_window_that_holds_the_reply_too_is_cleared_for_a_long_one(server):
    job, essay = Job(7), "Word. " * 3000
    agent = job.agent(server, window=8000, max_tokens=16_000)
    server.window = Window(8000, shared=True)
    server.respond = lambda seen: job(seen) if job.done < 7 or is_summary(seen) else essay
    run = await agent.run(TASK)
    assert (run.output, run.limits_reached) == (essay, {})


@pytest.mark.parametrize(
    ("compaction", "why"), [(Compaction(), "task alone"), (None, "compaction is off")]
)
async def test_a_task_that_cannot_fit_fails_with_the_cause(server, compaction, why):
    server.window = Window(1000)
    with pytest.raises(RunFailed, match=why):
        await Agent("a", model=MODELS["chat"], compaction=compaction).run("Words. " * 2000)


async def test_ollama_is_never_left_to_drop_messages(server):
    server.ollama, job = Ollama(4096), Job(20)
    server.respond = job
    agent = Agent("reader", model="ollama:qwen3", tools=[job.read], max_steps=None)
    assert (await agent.run(TASK)).status == "completed"
    with pytest.raises(RunFailed, match="silently drop"):
        await Agent("a", model="ollama:qwen3", compaction=None).run("Words. " * 5000)
    assert server.ollama.dropped == 0


async def test_ollama_is_never_left_to_drop_messages_for_images(server):
    server.ollama, image = Ollama(4096), Attachment(b"\x89PNG", "image/png")
    agent = Agent("viewer", model="ollama:llava")
    for count in 1, 2, 3:
        await agent.run(["Look.", *[image] * count], conversation="album")
    with pytest.raises(RunFailed, match="silently drop"):
        await agent.run(["Look.", *[image] * 6], conversation="album")
    assert server.ollama.dropped == 0


async def test_a_starved_call_is_not_repeated_at_the_same_limit():
    def think(request):
        return "Yes." if request.max_tokens > 5000 else Reply((Reasoning("Hm."),), "length")

    model = FakeModel(think)
    assert (await Agent("a", model=model).run("Go")).output == "Yes."
    with pytest.raises(RunFailed, match="used all of max_tokens=900 before it said anything"):
        await Agent("a", model=model, max_tokens=900).run("Go")
    assert [request.max_tokens for request in model.requests] == [4096, 16_384, 900]


@pytest.mark.parametrize("settings", [{"at": 80}, {"at": 0}, {"at": "0.8"}, {"model": 3}])
def test_bad_options_are_refused(settings):
    with pytest.raises(ConfigError, match="Compaction"):
        Compaction(**settings)
