"""The call in which an agent answers with what it has, because its money is nearly gone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tenuto.agents.compaction.shortening import abridged, text_of
from tenuto.execution.metering import LastCall
from tenuto.messages import Message, Prompt, Reply, Request
from tenuto.models.model import Model
from tenuto.pricing.bounds import preamble_tokens

_NOTICE = (
    "The money for this task is nearly gone, and this is your last reply. You cannot call tools. "
    "Give your final answer now, briefly, from what you know, and say what is left undone."
)
_LATEST = "Your latest calls and their results, abridged:"
_ABRIDGED_SIZES = (32_000, 8_000, 4_000, 2_000, 400)

_NOTICE_TOKENS = 1_000
"""Bounds the notice and the shortest abridgement, with their framing."""
_ANSWER_TOKENS = 1_500
_REASONED_ANSWER_TOKENS = 4_096
_BYTES_PER_TOKEN = 4


def last_call_for(agent: str, model: Model, max_tokens: int | None, *, delegates: bool) -> LastCall:
    """What the agent at this path keeps money back for."""
    reasons = model.default_max_tokens > _REASONED_ANSWER_TOKENS
    limit = max_tokens or model.default_max_tokens
    least = min(_ANSWER_TOKENS, limit)
    wanted = min(_REASONED_ANSWER_TOKENS, limit) if reasons else least
    # A sub-agent's last answer is of no use unless its caller can afford to read it.
    heard = _ANSWER_TOKENS * _BYTES_PER_TOKEN if delegates else 0
    return LastCall(agent, _NOTICE_TOKENS + heard, wanted, least)


def price_of_answer(model: Model, request: Request, max_tokens: int | None) -> int:
    """What an agent needs to answer at once, if its task is another agent's answer."""
    last = last_call_for("", model, max_tokens, delegates=True)
    return model.worst_case(preamble_tokens(request) + last.added_tokens, last.least_output)


def last_requests(
    whole: Request, answered: Request | None, unsent: Sequence[Message], pinned: Sequence[Message]
) -> Iterator[Request]:
    """Ever cheaper forms of the last call. The money that was kept back covers the final one.

    Args:
        whole: The request that there was no money for.
        answered: The one before it, by which that money was reckoned.
        unsent: What has been said since, whose size could not be known then.
        pinned: The steering messages since then, which are the last thing to be abridged.
    """
    yield _with_notice(whole, _NOTICE)
    if answered:
        base = replace(
            answered, messages=(*answered.messages, *pinned), max_tokens=whole.max_tokens
        )
        texts = list(map(text_of, unsent))
        forms = (
            abridged("\n\n".join(abridged(text, size // len(texts)) for text in texts), size)
            for size in _ABRIDGED_SIZES
        )
        for latest in dict.fromkeys(forms):
            yield _with_notice(base, f"{_LATEST}\n\n{latest}\n\n{_NOTICE}" if latest else _NOTICE)
        if pinned:
            yield _with_notice(base, _NOTICE)
            told = abridged("\n\n".join(map(text_of, pinned)), _ABRIDGED_SIZES[-1])
            base = replace(base, messages=(*answered.messages, Prompt((told,))))
            yield _with_notice(base, _NOTICE)


def _with_notice(request: Request, notice: str) -> Request:
    has_called = any(isinstance(each, Reply) and each.tool_calls for each in request.messages)
    return replace(
        request,
        messages=(*request.messages, Prompt((notice,), is_from_loop=True)),
        tools=request.tools if has_called else (),
        allow_tools=False,
    )
