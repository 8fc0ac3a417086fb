"""The worst case of agents and their tools."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import ceil
from operator import or_
from typing import Any

from tenuto.agents.agent import Agent
from tenuto.agents.middleware import around
from tenuto.agents.tools.delegation import MAX_DEPTH, Delegate
from tenuto.agents.tools.function import Tool
from tenuto.estimates.references import cost_of_code
from tenuto.estimates.worst_case import Cost, Estimator, WorstCase, dearest, forecast
from tenuto.messages import Request
from tenuto.models.model import Model
from tenuto.pricing.bounds import (
    MESSAGE_FRAMING,
    TOOL_CHOICE,
    TOOL_FRAMING,
    Anchor,
    preamble_tokens,
    with_margin,
)

_COMPLAINT_TOKENS = 500
"""For what the loop tells a model about a bad answer or refused calls."""
_BYTES_PER_TOKEN = 4
"""A hold counts new text by the byte, so it is about this much larger than the bill for it."""
_MOST_PRICINGS = 100


@forecast.register(Agent)
def _agent(agent: Agent[Any], tokens: int, estimator: Estimator) -> WorstCase:
    if estimator.depth >= MAX_DEPTH:
        return WorstCase(Cost(), _COMPLAINT_TOKENS, note="past the depth limit")
    estimator.assume(
        "Every agent takes all its steps, writes max_tokens each time and calls its dearest tool "
        "as often as it may. Nothing is read from a cache."
    )
    inside = replace(estimator, depth=estimator.depth + 1, state=None)
    written = with_margin(agent.max_tokens)  # Another model may count the same text differently.
    tools = [call.tool for call in agent.parts().values()]
    toolsets = agent.toolbox.toolsets
    steps = agent.max_steps if tools or toolsets else min(agent.max_steps, 1 + agent.max_reasks)
    uses = (steps - 1) * agent.max_tool_calls  # The last step may call no tool.
    parts = tuple(inside.of(tool, written).repeated(uses) for tool in tools if uses)

    specs = tuple(tool.spec for tool in tools)
    is_fixed = isinstance(agent.instructions, str)
    request = Request((), str(agent.instructions) if is_fixed else "", specs, agent.output.schema)
    fixed = preamble_tokens(request) + 2 * MESSAGE_FRAMING + (TOOL_CHOICE if tools else 0)
    prompt = tokens + (0 if is_fixed else estimator.result_tokens)
    result = max((part.output + 2 * TOOL_FRAMING for part in parts), default=0)
    growth = written + _COMPLAINT_TOKENS + agent.max_tool_calls * result

    models = agent.real_models(estimator.model)
    own, stride = Cost(), ceil(steps / _MOST_PRICINGS)
    for done in range(0, steps, stride):  # A group of steps is priced as its last.
        count = min(stride, steps - done)
        earlier = done + count - 1
        size = fixed + prompt + earlier * growth
        held = size + (_BYTES_PER_TOKEN - 1) * (growth if earlier else prompt)
        own += _call(models, size, held, agent.max_tokens, estimator) * count
    cost = own + dearest(parts) + _callbacks(agent, estimator)
    for toolset in toolsets:
        cost += Cost.unseen(f"The tools of {toolset.name!r} are known only once it is connected.")
    return WorstCase(cost, written, parts, "its dearest tool counts" if len(parts) > 1 else "")


def _call(
    models: Sequence[Model], size: int, held: int, max_tokens: int, estimator: Estimator
) -> Cost:
    def price(model: Model, tokens: int) -> int:
        within_window = model.bound(Request(()), Anchor(0, tokens))
        return model.worst_case(within_window, max_tokens)

    tries = [Cost(1, price(model, size), price(model, held)) for model in models]
    if not estimator.retries:
        return reduce(or_, tries)
    # An attempt whose outcome is unknown is booked at its whole hold.
    lost = [replace(each, nanos=each.largest_hold) for each in tries]
    return sum((each * (1 + m.retries) for each, m in zip(lost, models, strict=True)), Cost())


def _callbacks(agent: Agent[Any], estimator: Estimator) -> Cost:
    if around(agent.middleware, "model"):
        return Cost.unseen(f"Middleware of {agent.name!r} may change or repeat its model calls.")
    hooks = [
        *(layer.run for layer in around(agent.middleware, "run")),
        *(layer.tool for layer in around(agent.middleware, "tool")),
    ]
    if hooks:
        estimator.assume("Middleware makes no prompt, result or answer longer.")
    owner = f"A callback of {agent.name!r}"
    return cost_of_code(owner, estimator, agent.instructions, agent.make_deps, *hooks)


@forecast.register(Tool)
def _tool(tool: Tool[Any, Any], tokens: int, estimator: Estimator) -> WorstCase:
    cost = cost_of_code(f"The tool {tool.name!r}", estimator, tool.function, tool.gate.approval)
    return WorstCase(cost, max(estimator.result_tokens, _COMPLAINT_TOKENS))


@forecast.register(Delegate)
def _delegate(delegate: Delegate, tokens: int, estimator: Estimator) -> WorstCase:
    if estimator.depth >= MAX_DEPTH:
        return WorstCase(Cost(), _COMPLAINT_TOKENS, note="past the depth limit")
    child = replace(estimator, state=None).of(delegate.child, tokens)
    asking = cost_of_code(f"The approval of {delegate.name!r}", estimator, delegate.gate.approval)
    return replace(child, cost=child.cost + asking, output=max(child.output, _COMPLAINT_TOKENS))
