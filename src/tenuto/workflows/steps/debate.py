"""`debate`: speakers take turns, and a judge rules after each round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from tenuto.checks import check_count
from tenuto.errors import ConfigError, InputError
from tenuto.execution import compatibility
from tenuto.execution.decisions import holds
from tenuto.execution.scope import Scope
from tenuto.nodes import Kind, Node, Tree
from tenuto.values import as_text
from tenuto.workflows.fields import check_functions, field_of, has_field, with_text
from tenuto.workflows.rendering import handed_on
from tenuto.workflows.step import Control, Source, Step, named_steps

T = TypeVar("T")


class Ruling(BaseModel):
    """A ready-made output type for a judge."""

    conclusion: str = Field(description="The best-supported answer so far, and why.")
    converged: bool = Field(description="Whether another round would change nothing.")


@dataclass(frozen=True)
class Speech:
    round: int
    speaker: str
    content: Any


class Transcript(tuple[Speech, ...]):
    """In a prompt it reads as one paragraph per speech."""

    def as_prompt(self) -> str:
        return "\n\n".join(f"[{s.speaker}, round {s.round}]\n{as_text(s.content)}" for s in self)

    __str__ = as_prompt


@dataclass(frozen=True)
class DebateResult(Generic[T]):
    """In a prompt it reads as the verdict."""

    transcript: Transcript
    verdict: T
    """The judge's ruling on the last round."""
    converged: bool
    rounds: int

    def as_prompt(self) -> T:
        return self.verdict

    def __str__(self) -> str:
        return as_text(self.verdict)


class Debate(Control):
    kind = Kind("debate")
    local = ("topic", "transcript", "round", "speaker", "verdict")

    def __init__(
        self,
        name: str,
        speakers: Sequence[Step],
        judge: Step,
        *,
        topic: Source | None,
        until: Callable[[Any], Any] | None,
        max_rounds: int,
        window: int | None,
    ) -> None:
        if len(speakers) < 2:
            raise ConfigError(f"The debate {name!r} needs at least two speakers.")
        check_functions(name, until=until)
        if until is None and not has_field(judge.runnable, "converged"):
            raise ConfigError(
                f"The debate {name!r} cannot tell when it is settled. Give it until=, or a judge "
                "whose output has a `converged` field, such as Ruling."
            )
        self.name = name
        self.speakers = speakers
        self.judge = judge
        self.topic = topic
        self.until = until or _has_converged
        self.max_rounds = check_count(max_rounds, "max_rounds")
        self.window = None if window is None else check_count(window, "window")
        self.sources = (topic,)
        self.steps = named_steps([*speakers, judge], f"the debate {name!r}")

    async def execute(self, scope: Scope, input: Any) -> DebateResult[Any]:
        state = scope.state
        topic = await self.topic.value(scope, state) if self.topic else handed_on(state.previous)
        said: list[Speech] = []
        verdict = None

        async def speak(step: Step, round: int, heard: Sequence[Speech], request: str) -> Any:
            transcript = Transcript(heard)
            so_far = f"The debate so far:\n\n{transcript.as_prompt()}\n\n" if heard else ""
            return await step.run(
                scope,
                f"{step.name}:{round}",
                with_text(topic, so_far + request),
                topic=topic,
                transcript=transcript,
                verdict=verdict,
                round=round,
                speaker=step.name,
            )

        for round in count(1):
            for speaker in self.speakers:
                heard = said[-self.window :] if self.window else said
                request = f"You are {speaker.name}. Make your case for round {round}."
                said.append(
                    Speech(round, speaker.name, await speak(speaker, round, heard, request))
                )
            verdict = await speak(
                self.judge, round, said, f"Rule on the debate after round {round}."
            )
            converged = await holds(scope, f"is.settled:{round}", self.until, verdict)
            # A cap that a deploy has lowered does not undo a round that has begun.
            went_on = scope.tree.child(scope.node, f"{self.speakers[0].name}:{round + 1}")
            if converged or (round >= self.max_rounds and not went_on):
                break
        return DebateResult(Transcript(said), verdict, converged, round)

    def check_shape(self, tree: Tree, node: Node) -> None:
        turns = (f"{name}:{round}" for round in count(1) for name in self.steps)
        compatibility.check_order(self, tree, node, turns)

    def restore(self, tree: Tree, node: Node) -> DebateResult[Any]:
        *turns, ruling = tree.declared_children(node)
        said = (
            Speech(int(turn.segment.partition(":")[2]), turn.name, self.output_of(tree, turn))
            for turn in turns
            if turn.name != ruling.name
        )
        saved = node.result
        verdict = self.output_of(tree, ruling)
        return DebateResult(Transcript(said), verdict, saved["converged"], saved["rounds"])


def _has_converged(verdict: Any) -> bool:
    if (converged := field_of(verdict, "converged")) is None:
        raise InputError("The judge's ruling has no `converged`. Give the debate until=.")
    return bool(converged)
