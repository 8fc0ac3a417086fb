"""The messages that a model reads, made from inputs, tool results and earlier runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tenuto.execution import Scope
from tenuto.journal.queries import history
from tenuto.messages import (
    ATTACHMENTS,
    MESSAGES,
    REPLIES,
    TOOL_RESULTS,
    Attachment,
    Message,
    Prompt,
    Reply,
    Text,
    ToolCall,
    ToolResult,
)
from tenuto.nodes import Blob, Node, Tree, kinds, paths
from tenuto.values import as_text

_ATTACHMENT_FIELDS = Attachment.__dataclass_fields__.keys()


def prompt_from(data: Any) -> Prompt:
    """Text and attachments keep their order. Other data is shown as JSON."""
    if isinstance(data, list) and any(map(_is_attachment, data)):
        return Prompt(tuple(item for part in data for item in prompt_from(part).content))
    files: list[Attachment] = []
    text = as_text(_set_aside(data, files))
    return Prompt(tuple(files) if _is_attachment(data) else (text, *files))


def result_messages(results: list[tuple[ToolResult, Node | None]]) -> list[Message]:
    """A step's tool results, followed by any files that they hold."""
    files: list[Attachment] = []
    messages: list[Message] = []
    for result, node in results:
        before = len(files)
        content = _set_aside(result.content, files)
        if node and (edited := node.detail.edited) is not None:
            # Or the model would report what it asked for, and not what was done.
            content = {"approver_changed_arguments_to": edited, "result": content}
        elif len(files) == before:
            messages.append(result)
            continue
        messages.append(replace(result, content=content))
    return [*messages, Prompt(tuple(files), is_from_loop=True)] if files else messages


def _is_attachment(data: Any) -> bool:
    return (
        isinstance(data, dict)
        and data.get("kind") == "attachment"
        and data.keys() == _ATTACHMENT_FIELDS
    )


def _set_aside(data: Any, files: list[Attachment]) -> Any:
    if _is_attachment(data):
        try:
            files.append(ATTACHMENTS.load(data))
        except ValueError:
            return data
        return f"[attachment {len(files)}]"
    if isinstance(data, dict):
        return {key: _set_aside(value, files) for key, value in data.items()}
    return [_set_aside(item, files) for item in data] if isinstance(data, list) else data


_Result = tuple[ToolResult, Node | None]

_LONGEST_UNREAD = 2000
_UNFINISHED = "This call has no result: the turn ended first. It may or may not have run."


async def join_conversation(scope: Scope, prompt: Prompt, most_turns: int | None) -> list[Message]:
    """Save the prompt as middleware has left it, for later turns, and return the history."""
    walk, said = scope.walk, Blob.of(MESSAGES.dump(prompt), "The prompt")
    scope.node.refs = {"prompt": said.hash}
    walk.stage_blobs(said)
    scope.stage()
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
    last, root = None, tree[""]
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
