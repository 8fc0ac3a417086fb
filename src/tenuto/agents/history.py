"""What an agent has said and been told, read back from its nodes and from earlier runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tenuto.agents.prompts import result_messages
from tenuto.execution import Scope
from tenuto.execution.steering import messages_before
from tenuto.journal.queries import history
from tenuto.journal.queries.history import PastRun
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


class Place(NamedTuple):
    """Where in a history something was said. Later places compare as greater."""

    run: int
    """The run's number in its conversation, or 0 outside one."""
    step: int
    """The agent's step, or 0 for its prompt."""


@dataclass(frozen=True)
class Entry:
    """Messages that stay together: a prompt, or a reply and the results of its calls."""

    place: Place
    messages: tuple[Message, ...]
    id_mark: str = ""
    """Tells the ids of steering messages from those of the step that follows them."""

    def with_ids(self) -> Iterator[tuple[str, Message]]:
        """Each message, with the id by which a model can ask to read it."""
        run, step = self.place
        prefix = f"{run}.{step}" if run else str(step)
        return (
            (f"{prefix}.{self.id_mark}{index}", message)
            for index, message in enumerate(self.messages)
        )


async def join_conversation(scope: Scope, prompt: Prompt, most_turns: int | None) -> list[PastRun]:
    """Save the prompt as middleware has left it, for later runs, and return the earlier ones."""
    walk, said = scope.walk, Blob.of(MESSAGES.dump(prompt), "The prompt")
    scope.node.refs = {"prompt": said.hash}
    walk.stage_blobs(said)
    scope.stage()
    run = walk.run
    return await walk.db.retry_forever(
        history.turns_of, run.conversation or "", run.turn, most_turns
    )


def messages_of(runs: Sequence[PastRun]) -> list[Message]:
    """A conversation's history, whole."""
    return [message for entry in entries_of(runs) for message in entry.messages]


def entries_of(runs: Sequence[PastRun], *, abridge_unread: bool = True) -> Iterator[Entry]:
    """The history that these runs of a conversation have left.

    Every tool call has a result, however its run ended, and rejected answers are left out.
    """
    for number, prompt, tree in runs:
        yield Entry(Place(number, 0), (MESSAGES.load(prompt.value),))
        root, step, reply = tree[""], 0, None
        for step, reply, results in _steps(tree, ""):
            yield from _steering(tree, "", Place(number, step))
            if results:
                is_cut = abridge_unread and not _was_read(tree, step)
                said = _calls_alone(reply) if root.detail.withheld else reply
                told = result_messages(_abridged(results) if is_cut else results)
                yield Entry(Place(number, step), (said, *told))
        yield from _steering(tree, "", Place(number, step + 1))  # The run ended before its reply.
        if root.status == "completed":
            answer = as_text(root.result)
            if not reply or reply.text != answer or reply.tool_calls:
                reply = Reply((Text(answer),))
            yield Entry(Place(number, step + 1), (reply,))


def own_entries(tree: Tree, agent: str, run: int) -> Iterator[Entry]:
    """The steps that the agent at this path has taken so far."""
    for step, reply, results in _steps(tree, agent):
        yield from _steering(tree, agent, Place(run, step))
        yield Entry(Place(run, step), (reply, *result_messages(results)))


def _steering(tree: Tree, agent: str, place: Place) -> Iterator[Entry]:
    if messages := messages_before(tree, agent, place.step):
        yield Entry(place, tuple(messages), id_mark="s")


def _steps(tree: Tree, agent: str) -> Iterator[tuple[int, Reply, list[_Result]]]:
    """Each reply, with the results of its calls if they were run."""
    for turn in tree.children(agent):
        if turn.is_turn and turn.status == "completed":
            reply = REPLIES.load(turn.result)
            has_run = any(node.kind == kinds.TOOL_CALL for node in tree.children(turn.path))
            results = [
                _result(call, tree.get(paths.tool_call(turn.path, position)))
                for position, call in enumerate(reply.tool_calls if has_run else ())
            ]
            yield paths.number_of(turn.path), reply, results


def _calls_alone(reply: Reply) -> Reply:
    """Without the provider's own ids too, which would refer to the reasoning that is left out."""
    return Reply(tuple(replace(call, native=None) for call in reply.tool_calls))


def _was_read(tree: Tree, step: int) -> bool:
    following = tree.get(paths.turn("", step + 1))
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
