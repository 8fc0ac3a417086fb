"""A conversation's history, rebuilt from the runs that make it up."""

from collections.abc import Iterator
from dataclasses import replace

from tenuto.agents.prompts import result_messages
from tenuto.execution.scope import Scope
from tenuto.journal.queries import history
from tenuto.messages import (
    MESSAGES,
    REPLIES,
    TOOL_RESULTS,
    Message,
    Prompt,
    Reply,
    Text,
    ToolCall,
    ToolResult,
)
from tenuto.nodes import Blob, Node, Tree, kinds, paths
from tenuto.values import as_text

_Result = tuple[ToolResult, Node | None]

_LONGEST_UNREAD = 2000
_UNFINISHED = "This call has no result: the turn ended first. It may or may not have run."


async def join_conversation(scope: Scope, prompt: Prompt, most_turns: int | None) -> list[Message]:
    """Save the prompt as middleware has left it, for later turns, and return the history."""
    walk, said = scope.walk, Blob.of(MESSAGES.dump(prompt), "The prompt")
    scope.node.refs = {"prompt": said.hash}
    walk.stage_blobs(said)
    walk.stage(scope.node)
    run = walk.run
    return messages_of(
        await walk.db.retry_forever(history.turns_of, run.conversation or "", run.turn, most_turns)
    )


def messages_of(turns: list[tuple[Blob, Tree]]) -> list[Message]:
    """The history, from each earlier run's prompt and nodes.

    Every tool call has a result, however its run ended, and rejected answers are left out.
    """
    return [
        m for prompt, tree in turns for m in (MESSAGES.load(prompt.value), *_after_prompt(tree))
    ]


def _after_prompt(tree: Tree) -> Iterator[Message]:
    last, root = None, tree.attempts("")[-1]
    for turn in tree.children(""):
        if turn.is_turn and turn.status == "completed":
            last = REPLIES.load(turn.result)
            if any(node.kind == kinds.TOOL_CALL for node in tree.children(turn.path)):
                nodes = (
                    tree.get(paths.tool_call(turn.path, i)) for i in range(len(last.tool_calls))
                )
                results = list(map(_result, last.tool_calls, nodes))
                yield _calls_alone(last) if root.detail.withheld else last
                yield from result_messages(results if _was_read(tree, turn) else _abridged(results))
    if root.status == "completed":
        answer = as_text(root.result)
        is_verbatim = last and last.text == answer and not last.tool_calls
        yield last if last and is_verbatim else Reply((Text(answer),))


def _calls_alone(reply: Reply) -> Reply:
    """Without the provider's own ids too, which would refer to the reasoning that is left out."""
    return Reply(tuple(replace(call, native=None) for call in reply.tool_calls))


def _was_read(tree: Tree, turn: Node) -> bool:
    following = tree.get(paths.turn("", paths.number_of(turn.path) + 1))
    return following is not None and following.status == "completed"


def _abridged(results: list[_Result]) -> list[_Result]:
    """No model has taken these, so their size or files may be what ended the turn."""
    return [
        (replace(result, content=_cut(as_text(result.content))), node) for result, node in results
    ]


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_UNREAD else f"{text[:_LONGEST_UNREAD]} [cut short]"


def _result(call: ToolCall, node: Node | None) -> _Result:
    if node and node.status == "completed":
        return TOOL_RESULTS.load(node.result), node
    return ToolResult(call.id, call.name, _UNFINISHED, True), None
