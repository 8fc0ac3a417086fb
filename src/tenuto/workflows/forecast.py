"""The worst case of workflows and each kind of step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tenuto.estimates.references import cost_of_code
from tenuto.estimates.worst_case import Cost, Estimator, WorstCase, dearest, forecast, total
from tenuto.pricing.bounds import text_tokens
from tenuto.workflows.sequence import StepSequence
from tenuto.workflows.step import Control, Source, Step
from tenuto.workflows.steps.choice import Route, When
from tenuto.workflows.steps.debate import Debate
from tenuto.workflows.steps.evaluate import Evaluate
from tenuto.workflows.steps.fan_out import Map, Parallel
from tenuto.workflows.steps.function import Function
from tenuto.workflows.steps.waits import Question, Sleep
from tenuto.workflows.templates import Template

_WORDING = 200
"""Tokens for what a step itself puts around a value: a name, tags, or a request."""
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class _Sizes:
    """A workflow's state, in tokens."""

    input: int
    previous: int
    largest: int
    """The largest single value so far, where a map's output counts as its items."""
    outputs: Mapping[str, int] = field(default_factory=dict)
    local: Mapping[str, int] = field(default_factory=dict)


@forecast.register(StepSequence)
def _workflow(workflow: StepSequence[Any], tokens: int, estimator: Estimator) -> WorstCase:
    sizes, parts = _Sizes(tokens, tokens, tokens), []
    for step in workflow.steps.values():
        part = _step(step, replace(estimator, state=sizes))
        parts.append(part)
        named = [part, *part.parts] if isinstance(step.runnable, Parallel) else [part]
        single = part.parts[0] if isinstance(step.runnable, Map) else part
        outputs = {**sizes.outputs, **{each.name: each.output for each in named}}
        sizes = _Sizes(tokens, part.output, max(sizes.largest, single.output), outputs)
    return WorstCase(total(parts), sizes.previous, tuple(parts))


def _step(step: Step, estimator: Estimator, default: int | None = None, **local: int) -> WorstCase:
    sizes = replace(estimator.state, local={**estimator.state.local, **local})
    tokens = sizes.previous if default is None else default
    tokens = _source(step.source, replace(estimator, state=sizes), tokens)
    inner = replace(estimator, state=sizes if isinstance(step.runnable, Control) else None)
    return replace(inner.of(step.runnable, tokens).within(step.caps), name=step.name)


def _source(source: Source | None, estimator: Estimator, default: int) -> int:
    sizes: _Sizes = estimator.state
    if source is None:
        return default
    if source.template:
        estimator.assume("A template inserts a value once for each mention, even in a loop.")
        return _template(source.template, sizes)
    estimator.assume("A function that builds a prompt may also include the whole state, once.")
    held = sizes.input, *sizes.outputs.values(), *sizes.local.values()
    return estimator.result_tokens + sum(held)


def _template(template: Template, sizes: _Sizes) -> int:
    values = {"input": sizes.input, "previous": sizes.previous, **sizes.local}
    values |= {f"outputs.{name}": size for name, size in sizes.outputs.items()}
    values["outputs"] = sum(size + _WORDING for size in sizes.outputs.values())
    mentions: dict[str, list[list[str]]] = {}
    for root, *path in template.references():
        if root == "outputs" and path:
            root, path = f"outputs.{path[0]}", path[1:]
        elif root not in values:
            root, path = "input", [root, *path]
        mentions.setdefault(root, []).append(path)
    inserted = (values[root] * _copies(paths) for root, paths in mentions.items())
    return text_tokens(template.source) + sum(inserted)


def _copies(paths: list[list[str]]) -> int:
    """Different fields of one value add up to no more than one copy of it."""
    return max(sum(path[: len(other)] == other for other in paths) for path in paths)


@forecast.register(Function)
def _function(function: Function, tokens: int, estimator: Estimator) -> WorstCase:
    reason = (
        f"The function {function.name!r} may call agents. Give its step a "
        "Budget(usd=..., calls=...), or Budget(calls=0) if it calls none."
    )
    return WorstCase(Cost.unseen(reason), estimator.result_tokens)


@forecast.register(Question)
def _question(question: Question, tokens: int, estimator: Estimator) -> WorstCase:
    return WorstCase(Cost(), estimator.result_tokens)


@forecast.register(Sleep)
def _sleep(sleep: Sleep, tokens: int, estimator: Estimator) -> WorstCase:
    return WorstCase(Cost(), tokens)


@forecast.register(Route)
def _route(route: Route, tokens: int, estimator: Estimator) -> WorstCase:
    parts = [_step(step, estimator, estimator.state.input) for step in route.alternatives]
    return _choice(parts, _callbacks(route, estimator, route.key), 0)


@forecast.register(When)
def _when(when: When, tokens: int, estimator: Estimator) -> WorstCase:
    parts = [_step(step, estimator) for step in when.alternatives]
    return _choice(
        parts, _callbacks(when, estimator, when.condition), 0 if when.otherwise else tokens
    )


def _choice(parts: Sequence[WorstCase], deciding: Cost, handed_on: int) -> WorstCase:
    output = max(handed_on, *(part.output for part in parts))
    note = "its dearest branch counts" if len(parts) > 1 else ""
    return WorstCase(dearest(parts) + deciding, output, tuple(parts), note)


@forecast.register(Parallel)
def _parallel(parallel: Parallel, tokens: int, estimator: Estimator) -> WorstCase:
    parts = tuple(_step(step, estimator) for step in parallel.steps.values())
    return WorstCase(total(parts), sum(part.output + _WORDING for part in parts), parts)


@forecast.register(Map)
def _map(fan_out: Map, tokens: int, estimator: Estimator) -> WorstCase:
    estimator.assume(
        "A map gets max_items items, each at most as large as the largest value before it."
    )
    item = estimator.state.largest
    if fan_out.over:
        item = max(item, estimator.result_tokens)
    body = _step(fan_out.body, estimator, item, item=item, index=10).repeated(fan_out.max_items)
    return WorstCase(body.cost, fan_out.max_items * (body.output + _WORDING), (body,))


@forecast.register(Evaluate)
def _evaluate(loop: Evaluate, tokens: int, estimator: Estimator) -> WorstCase:
    sizes: _Sizes = estimator.state
    task = _source(loop.task, estimator, sizes.input if loop.first else tokens)
    drafts, reviews = list[WorstCase](), list[WorstCase]()
    draft = feedback = attempts = longest = 0
    for number in range(min(loop.max_iterations, _MOST_ROUNDS)):
        local = {"task": task, "attempts": attempts}
        if number == 0 and loop.first:
            draft = sizes.outputs[loop.first]
        else:
            prompt = task + (draft + feedback + _WORDING if number else 0)
            writer = loop.reviser if number else loop.generator
            drafts.append(_step(writer, estimator, prompt, draft=draft, **local))
            draft = drafts[-1].output
        review = draft
        if loop.evaluator:
            prompt = task + draft + _WORDING
            reviews.append(_step(loop.evaluator, estimator, prompt, draft=draft, **local))
            review = reviews[-1].output
        feedback += review + _WORDING
        attempts += draft + review + _WORDING
        longest = max(longest, draft + review + _WORDING)
    deciding = _callbacks(loop, estimator, loop.until, loop.score, loop.skip)
    return _rounds(loop, loop.max_iterations, [drafts, reviews], deciding, attempts + longest)


@forecast.register(Debate)
def _debate(debate: Debate, tokens: int, estimator: Estimator) -> WorstCase:
    topic = _source(debate.topic, estimator, tokens)
    turns: dict[str, list[WorstCase]] = {name: [] for name in debate.steps}
    said, verdict = list[int](), 0

    def speak(step: Step, heard: int) -> int:
        local = {"topic": topic, "transcript": heard, "verdict": verdict}
        turn = _step(step, estimator, topic + heard + _WORDING, round=10, speaker=64, **local)
        turns[step.name].append(turn)
        return turn.output + _WORDING

    for _ in range(min(debate.max_rounds, _MOST_ROUNDS)):
        for speaker in debate.speakers:
            said.append(speak(speaker, sum(said[-debate.window :] if debate.window else said)))
        verdict = speak(debate.judge, sum(said))
    deciding = _callbacks(debate, estimator, debate.until)
    return _rounds(debate, debate.max_rounds, [*turns.values()], deciding, sum(said) + verdict)


def _rounds(
    loop: Control, most: int, turns: list[list[WorstCase]], deciding: Cost, output: int
) -> WorstCase:
    """`turns` has each participant's forecast for every round."""
    parts = tuple(replace(each[-1], cost=total(each), times=len(each)) for each in turns if each)
    cost = total(parts) + deciding
    if most > _MOST_ROUNDS:
        cost += Cost.unseen(f"Only the first {_MOST_ROUNDS} rounds of {loop.name!r} are priced.")
    return WorstCase(cost, output, parts)


def _callbacks(step: Control, estimator: Estimator, *functions: object) -> Cost:
    return cost_of_code(f"A decision of {step.name!r}", estimator, *functions, reads_state=True)
