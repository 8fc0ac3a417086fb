"""The most that one invocation of an agent can cost."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import ceil
from operator import or_

from tenuto.agents.loop import AgentSpec
from tenuto.agents.middleware import layers_for
from tenuto.agents.tools.base import CORRECTION_TOKENS
from tenuto.agents.tools.deferred import OfferedTools
from tenuto.estimates import Cost, Estimator, WorstCase, cost_of_code, costliest
from tenuto.messages import Request
from tenuto.models.model import Model
from tenuto.pricing.bounds import (
    MESSAGE_FRAMING,
    TOOL_CHOICE,
    TOOL_FRAMING,
    preamble_tokens,
    with_margin,
)

_BYTES_PER_TOKEN = 4
"""A hold counts new text by the byte, so it is about this much larger than the bill for it."""

_MOST_PRICINGS = 100
_UNLIMITED_STEPS = 10**6


def loop_worst_case(
    agent: AgentSpec, models: Sequence[Model], tokens: int, estimator: Estimator
) -> WorstCase:
    """On an input of `tokens`, with these models in failover order."""
    estimator.assume(
        "Every agent takes all its steps, writes max_tokens each time and calls its dearest tool "
        "as often as it may. Nothing is read from a cache."
    )
    inside = replace(estimator, depth=estimator.depth + 1, state=None)
    max_tokens = agent.max_tokens or max(model.default_max_tokens for model in models)
    max_steps = agent.max_steps or _UNLIMITED_STEPS
    written = with_margin(max_tokens)  # Another model may count the same text differently.
    offered = OfferedTools(agent.toolbox.calls, ())
    tools = [call.tool for call in offered.calls.values()]
    toolsets = agent.toolbox.toolsets
    steps = max_steps if tools or toolsets else min(max_steps, 1 + agent.max_reasks)
    uses = (steps - 1) * agent.max_tool_calls  # The last step may call no tool.
    parts = tuple(inside.of(tool, written).repeated(uses) for tool in tools if uses)

    specs = offered.largest_specs
    is_fixed = isinstance(agent.instructions, str)
    request = Request((), str(agent.instructions) if is_fixed else "", specs, agent.output.schema)
    fixed = preamble_tokens(request) + 2 * MESSAGE_FRAMING + (TOOL_CHOICE if tools else 0)
    prompt = tokens + (0 if is_fixed else estimator.result_tokens)
    result = max((part.output + 2 * TOOL_FRAMING for part in parts), default=0)
    growth = written + CORRECTION_TOKENS + agent.max_tool_calls * result

    own, stride = Cost(), ceil(steps / _MOST_PRICINGS)
    for done in range(0, steps, stride):  # A group of steps is priced as its last.
        count = min(stride, steps - done)
        earlier = done + count - 1
        size = fixed + prompt + earlier * growth
        held = size + (_BYTES_PER_TOKEN - 1) * (growth if earlier else prompt)
        if offered.defers:  # A request whose tools have changed is counted by the byte anew.
            held = _BYTES_PER_TOKEN * size
        own += _call(models, size, held, max_tokens, estimator) * count
    cost = own + costliest(parts) + _callbacks(agent, estimator)
    for toolset in toolsets:
        cost += Cost.unseen(f"The tools of {toolset.name!r} are known only once it is connected.")
    return WorstCase(cost, written, parts, "its dearest tool counts" if len(parts) > 1 else "")


def _call(
    models: Sequence[Model], size: int, held: int, max_tokens: int, estimator: Estimator
) -> Cost:
    def cost(model: Model) -> Cost:
        # A hold goes by bytes, of which a full window has several for each token.
        tokens = model.within_window(size)
        bound = min(held, _BYTES_PER_TOKEN * model.within_window(held))
        return Cost(1, model.worst_case(tokens, max_tokens), model.worst_case(bound, max_tokens))

    tries = list(map(cost, models))
    if not estimator.retries:
        return reduce(or_, tries)
    # An attempt whose outcome is unknown is booked at its whole hold.
    lost = [replace(each, nanos=each.largest_hold) for each in tries]
    return sum((each * (1 + m.retries) for each, m in zip(lost, models, strict=True)), Cost())


def _callbacks(agent: AgentSpec, estimator: Estimator) -> Cost:
    if layers_for(agent.middleware, "model"):
        return Cost.unseen(f"Middleware of {agent.name!r} may change or repeat its model calls.")
    hooks = [
        *(layer.run for layer in layers_for(agent.middleware, "run")),
        *(layer.tool for layer in layers_for(agent.middleware, "tool")),
    ]
    if hooks:
        estimator.assume("Middleware makes no prompt, result or answer longer.")
    owner = f"A callback of {agent.name!r}"
    make_deps = agent.deps_factory and agent.deps_factory.function
    return cost_of_code(owner, estimator, agent.instructions, make_deps, *hooks)
