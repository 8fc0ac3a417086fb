"""A workflow that is a step reads the outputs of the steps around it."""

import pytest
from pydantic import BaseModel

from tenuto import Agent, ConfigError, Review, RunFailed, State, Step, Worker, Workflow
from tenuto.inspection import check
from tenuto.runs import walker
from tests.support.provider_server import MODELS
from tests.support.workers import PATIENCE, until

pytestmark = pytest.mark.both_databases


class Triage(BaseModel):
    urgent: bool


def agent(name, **options):
    return Agent(name, model=MODELS["anthropic"], **options)


classify, writer = agent("classify", output=Triage), agent("writer")
OUTER, INNER = Workflow("outer").step(classify), Workflow("inner", description="Writes replies.")


async def by_annotation(text: str, seen: State) -> bool:
    return seen[classify].urgent


NEEDY = {
    "template": INNER.step(writer, "{{ outputs.classify.urgent }}"),
    "prompt": INNER.step(writer, lambda s: str(s["classify"].urgent)),
    "function": INNER.step(writer).step(by_annotation),
    "lambda": INNER.step(lambda s: s.outputs["classify"].urgent),
    "skip": INNER.evaluate(
        writer, evaluator=agent("critic", output=Review), skip=lambda s: s[classify].urgent
    ),
    "first": INNER.evaluate(lambda draft: draft, first="classify", until=bool),
    "deep": INNER.loop(Workflow("deep").when(lambda s: s[classify].urgent, writer), until=bool),
}


@pytest.mark.parametrize("inner", NEEDY.values(), ids=NEEDY)
async def test_it_runs_as_a_step_and_is_refused_anywhere_else_before_any_call(fake, inner):
    async def calls_it(state):
        return (await inner.run("x")).output

    model, _ = fake(classify, Triage(urgent=True)), fake(writer, lambda request: "text")
    nested = OUTER.route(lambda s: "x", {"x": inner})
    wrong = [inner, OUTER.step(calls_it), OUTER.step(agent("boss", tools=[inner]))]
    wrong.append(Workflow("other").step(writer).step(inner))

    for definition in wrong:
        with pytest.raises(ConfigError, match="output of 'classify', which is not an earlier"):
            await definition.run("x")
        assert [finding.code for finding in check(definition)] == ["unknown-step"]
    with pytest.raises(ConfigError, match="'classify'"):
        await inner.start("x")
    with pytest.raises(ConfigError, match="'classify'"):
        inner.estimate()

    assert (model.requests, check(nested, inner)) == ([], [])
    assert nested.estimate().calls
    assert (await nested.run("x")).status == "completed"


async def test_the_nearest_step_that_has_run_counts_and_only_its_own_are_listed():
    inner = (
        INNER.step(lambda s: s["a"], name="before")
        .step(lambda: "inner", name="a")
        .step(lambda s: [s["before"], s["a"], s["b"], s.input, list(s.outputs)])
    )
    outer = Workflow("outer").step(lambda: "outer", name="a").step(lambda: "b", name="b")

    run = await outer.step(inner, "given").run()

    assert run.output == ["outer", "inner", "b", "given", ["before", "a"]]


def test_a_template_is_checked_once_its_workflow_is_made_a_step():
    with pytest.raises(ConfigError, match="Available: urgent"):
        OUTER.map(INNER.step(writer, "{{ outputs.classify.urgnet }}"))
    with pytest.raises(ConfigError, match="comes too late"):
        Workflow("outer").step(NEEDY["template"]).step(classify)


async def test_a_guarded_read_needs_no_outer_step(fake):
    def tolerant(state):
        try:
            return state[classify].urgent
        except KeyError:
            return None

    fake(classify, Triage(urgent=True))
    inner = INNER.parallel(
        tolerant,
        Step(lambda s: s["classify"].urgent if "classify" in s.outputs else None, name="tested"),
        Step(lambda text: text, "{{ outputs.classify is defined }}", name="template"),
    )

    assert list((await inner.run()).output.values()) == [None, None, "false"]
    assert list((await OUTER.step(inner).run("x")).output.values()) == [True, True, "true"]


async def test_an_item_is_not_mistaken_for_the_state():
    assert (await INNER.map(lambda item: item["n"]).run([{"n": 1}])).output == [1]


async def test_plain_python_never_hands_on_its_outputs(fake):
    hidden = INNER.step(lambda s: s["".join(["class", "ify"])])

    async def calls_it(state):
        return (await hidden.run("x")).output

    fake(classify, Triage(urgent=True))
    with pytest.raises(RunFailed, match="No step named 'classify'"):
        await OUTER.step(calls_it).run("x")


async def test_a_queued_branch_reads_through_every_level_after_a_wait(fake):
    fake(classify, Triage(urgent=True))
    leaf = Workflow("leaf").await_human("ok").step(lambda s: [s[classify], s["middle"], s.input])
    inner = INNER.step(lambda: 5, name="middle").map(leaf, over=lambda s: [1], queue="default")
    outer = OUTER.loop(inner, until=bool)

    async with Worker([outer]):
        run = await (await outer.start("x")).join(timeout=PATIENCE)
        run = await (await run.resume(True)).join(timeout=PATIENCE)

    assert run.output.output == [[Triage(urgent=True), 5, 1]]


@pytest.mark.parametrize("prompt", ["{{ outputs.long }}", lambda s: s["long"]])
def test_an_estimate_counts_the_outer_output(prompt):
    outer = Workflow("outer").step(agent("long", max_tokens=30_000)).step(writer, "Go")
    flat = outer.step(writer, prompt, name="again").estimate()

    assert outer.step(INNER.step(writer, prompt)).estimate().usd >= flat.usd


async def test_a_worker_without_the_outer_workflow_leaves_the_branch(fake, caplog, monkeypatch):
    async def calls_it(state):
        return (await outer.run("x")).output

    monkeypatch.setattr(walker, "LOOK_AGAIN_SECONDS", 0.1)
    fake(classify, Triage(urgent=True))
    inner = INNER.parallel(Step(lambda s: s[classify].urgent, name="read"), queue="default")
    outer, top = OUTER.step(inner), Workflow("top").step(calls_it)

    async with Worker([top, inner]):
        run = await top.start()
        await until(lambda: "'outer' is not among this worker's modules" in caplog.text)
    async with Worker([top, outer]):
        assert (await run.join(timeout=PATIENCE)).output == {"read": True}
