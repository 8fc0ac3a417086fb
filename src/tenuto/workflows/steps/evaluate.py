"""`evaluate`: draft, judge and revise until the draft is good enough."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tenuto.checks import check_count
from tenuto.errors import ConfigError, InputError
from tenuto.estimates import Estimator, WorstCase
from tenuto.execution import Scope, call_user_code, compatibility
from tenuto.nodes import Kind, Node, Tree, kinds, paths
from tenuto.values import Codec, Saved, as_text, explain, for_prompt
from tenuto.workflows.control import (
    Control,
    check_step,
    decide,
    decide_whether,
    estimate_loop,
    estimate_step,
    estimated_rounds,
    run_step,
)
from tenuto.workflows.fields import check_functions, field_of, has_field, with_text
from tenuto.workflows.flowchart import Drawn, Flowchart
from tenuto.workflows.state import WORDING_TOKENS, State, StateSizes, StateTypes
from tenuto.workflows.step import Step, StepInput, named_steps, with_input

T = TypeVar("T")

_SKIP = paths.numbered("skip", 1)
_FIRST = paths.numbered("first", 1)


class Review(BaseModel):
    """A ready-made output type for an evaluator."""

    feedback: str = Field(description="What to change, specifically.")
    score: int = Field(ge=1, le=10)
    approved: bool


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """One draft of an `Evaluation`, with its review."""

    draft: T
    review: Any
    score: float | None
    satisfied: bool


@dataclass(frozen=True)
class Evaluation(Generic[T]):
    """The output of an `evaluate` step. In a prompt it reads as the draft."""

    draft: T
    """The draft that satisfied, or else the best-scoring one."""
    review: Any
    """The evaluator's output for that draft."""
    score: float | None
    """That review's score, if it has one."""
    satisfied: bool
    """False if `max_iterations` was reached first."""
    skipped: bool
    """`skip` held, so the first draft was not reviewed."""
    attempts: tuple[Attempt[T], ...]
    """Every draft that was reviewed, in order."""

    @property
    def iterations(self) -> int:
        """How many drafts were reviewed."""
        return len(self.attempts)

    def as_prompt(self) -> T:
        """What a template or a parent agent gets in its place."""
        return self.draft

    def __str__(self) -> str:
        return as_text(self.draft)


@dataclass(eq=False)
class Evaluate(Control):
    """`Workflow.evaluate` describes the fields."""

    kind = Kind("evaluate")
    local = ("task", "draft", "attempts")

    name: str
    generator: Step
    evaluator: Step | None
    first: str | None
    until: Callable[[Any], Any] | None
    score: Callable[[Any], float] | None
    skip: Callable[[State], Any] | None
    max_iterations: int
    revise: StepInput | None

    def __post_init__(self) -> None:
        check_functions(self.name, until=self.until, score=self.score, skip=self.skip)
        check_count(self.max_iterations, "max_iterations")
        self.task = self.generator.source
        self.reviser = with_input(self.generator, self.revise)
        self.generator = with_input(self.generator, None)
        self.sources = (self.task,)
        self.steps = named_steps(filter(None, [self.generator, self.evaluator]), repr(self.name))
        reviewer = self.evaluator or self.generator
        if self.until is None and not has_field(reviewer.runnable, "approved"):
            raise ConfigError(
                f"The step {self.name!r} cannot tell when a draft is good enough. Give it until=, "
                "or an evaluator whose output has an `approved` field, such as Review."
            )

    def check(self, types: StateTypes) -> set[str]:
        if self.first is not None and self.first not in types.outputs:
            raise ConfigError(f"first={self.first!r} of {self.name!r} is not an earlier step.")
        return super().check(types) | check_step(self.reviser, replace(types, local=self.local))

    async def execute(self, scope: Scope, input: Any) -> Evaluation[Any]:
        state, attempts = scope.state, list[Attempt[Any]]()
        if self.task:
            task = await self.task.value(scope, state)
        else:
            task = state.input if self.first else for_prompt(state.previous)
        is_skipped = await self._is_skipped(scope)
        for number in count(1):
            local = {"task": task, "attempts": tuple(attempts)}
            if number == 1 and self.first:
                draft = await self._first_draft(scope)
            else:
                prompt = _revision_prompt(task, attempts)
                last = attempts[-1].draft if attempts else None
                writer = self.reviser if attempts else self.generator
                draft = await run_step(
                    scope, writer, paths.numbered("draft", number), prompt, draft=last, **local
                )
            if is_skipped:
                return Evaluation(draft, None, None, True, True, ())
            attempts.append(await self._judge(scope, number, draft, local))
            # A cap that a deploy has lowered does not undo a draft that has begun.
            went_on = scope.child(paths.numbered("draft", number + 1))
            if attempts[-1].satisfied or (number >= self.max_iterations and not went_on):
                break
        return _best(attempts)

    def check_replay(self, tree: Tree, node: Node) -> None:
        def segments() -> Iterator[str]:
            for number in count(1):
                if number > 1 or not self.first:
                    yield paths.numbered("draft", number)
                if self.evaluator:
                    yield paths.numbered("review", number)

        compatibility.check_order(self, tree, node, segments())

    def restore(self, tree: Tree, node: Node) -> Evaluation[Any]:
        result = node.result

        def draft(number: int) -> Any:
            if saved := tree.child(node, paths.numbered("draft", number)):
                return self.output_of(tree, saved)
            if first := tree.child(node, _FIRST):
                return self._drafts.restore(first.saved_output)
            return self._drafts.load((result["attempts"] or [result])[0]["draft"])

        if result["skipped"]:
            return Evaluation(draft(1), None, None, True, True, ())
        attempts = []
        for number, saved in enumerate(result["attempts"], 1):
            reviewed = tree.child(node, paths.numbered("review", number))
            review = self.output_of(tree, reviewed) if reviewed else draft(number)
            attempts.append(Attempt(draft(number), review, saved["score"], saved["satisfied"]))
        return _best(attempts)

    async def _is_skipped(self, scope: Scope) -> bool:
        """Decided before all else, so a `skip` that a deploy adds or removes changes nothing."""
        begun = scope.tree.children(scope.path)
        if begun and begun[0].status == "completed" and begun[0].segment == _SKIP:
            return bool(begun[0].result)
        if self.skip is None or (begun and begun[0].segment != _SKIP):
            return False
        return await decide_whether(scope, _SKIP, self.skip, scope.state)

    @property
    def _drafts(self) -> Codec[Any]:
        return self.generator.runnable.output_codec

    async def _first_draft(self, scope: Scope) -> Any:
        """Saves an earlier step's output as the type that the generator's drafts have."""

        async def convert(_: Scope) -> Saved:
            try:
                draft = self._drafts.validate(for_prompt(scope.state[self.first]))
            except ValidationError as error:
                raise InputError(
                    f"The output of {self.first!r} is not of the type that {self.generator.name!r} "
                    f"writes, so it cannot be the first draft: {explain(error)}."
                ) from None
            return self._drafts.store(draft, "The first draft")

        return await decide(scope, _FIRST, convert, self._drafts)

    async def _judge(
        self, scope: Scope, number: int, draft: Any, local: Mapping[str, Any]
    ) -> Attempt[Any]:
        review = draft
        if self.evaluator:
            prompt = with_text(
                local["task"],
                f"Review this response to the task above.\n\n{_tagged('response', draft)}",
            )
            given = draft if self.evaluator.runnable.kind == kinds.FUNCTION else prompt
            review = await run_step(
                scope, self.evaluator, paths.numbered("review", number), given, draft=draft, **local
            )

        async def rule(inner: Scope) -> dict[str, Any]:
            score = (
                await call_user_code(inner, self.score, review)
                if self.score
                else field_of(review, "score")
            )
            is_good = (
                await call_user_code(inner, self.until, review)
                if self.until
                else field_of(review, "approved")
            )
            if is_good is None and self.until is None:
                raise InputError(f"The review in {self.name!r} has no `approved`. Give until=.")
            return {"score": None if score is None else float(score), "satisfied": bool(is_good)}

        ruling = await decide(scope, paths.numbered("ruling", number), rule)
        score = None if ruling["score"] in (None, "NaN") else float(ruling["score"])
        return Attempt(draft, review, score, ruling["satisfied"])

    def worst_case(self, tokens: int, estimator: Estimator) -> WorstCase:
        sizes: StateSizes = estimator.state
        task = self.task.tokens(estimator) if self.task else sizes.input if self.first else tokens
        drafts, reviews = list[WorstCase](), list[WorstCase]()
        draft = feedback = attempts = longest = 0
        for number in estimated_rounds(self.max_iterations):
            local = {"task": task, "attempts": attempts}
            if number == 0 and self.first:
                draft = sizes.outputs[self.first]
            else:
                prompt = task + (draft + feedback + WORDING_TOKENS if number else 0)
                writer = self.reviser if number else self.generator
                drafts.append(estimate_step(writer, estimator, prompt, draft=draft, **local))
                draft = drafts[-1].output
            review = draft
            if self.evaluator:
                prompt = task + draft + WORDING_TOKENS
                reviews.append(
                    estimate_step(self.evaluator, estimator, prompt, draft=draft, **local)
                )
                review = reviews[-1].output
            feedback += review + WORDING_TOKENS
            attempts += draft + review + WORDING_TOKENS
            longest = max(longest, draft + review + WORDING_TOKENS)
        deciding = self.cost_of_deciding(estimator, self.until, self.score, self.skip)
        return estimate_loop(
            self, self.max_iterations, [drafts, reviews], deciding, attempts + longest
        )

    def output_type(self, previous: Any) -> Any:
        return Evaluation

    def draw(self, chart: Flowchart, title: str) -> Drawn:
        limit = f"{self.max_iterations} drafts"
        return chart.loop(self.steps.values(), f"{title}, good enough?", limit)


def _tagged(tag: str, value: Any) -> str:
    return f"<{tag}>\n{as_text(value)}\n</{tag}>"


def _revision_prompt(task: Any, attempts: list[Attempt[Any]]) -> Any:
    """With all earlier feedback, so that fixing the last point does not undo the first."""
    if not attempts:
        return task
    feedback = "\n".join(
        f"{number}. {as_text(field_of(attempt.review, 'feedback') or attempt.review)}"
        for number, attempt in enumerate(attempts, 1)
    )
    return with_text(
        task,
        f"Your latest draft:\n{_tagged('draft', attempts[-1].draft)}\n\n"
        f"Feedback on your drafts so far, oldest first:\n{feedback}\n\n"
        "Write a new draft that meets all of the feedback.",
    )


def _best(attempts: list[Attempt[Any]]) -> Evaluation[Any]:
    def merit(attempt: Attempt[Any]) -> tuple[bool, float]:
        return attempt.satisfied, float("-inf") if attempt.score is None else float(attempt.score)

    best = max(reversed(attempts), key=merit)  # Of equals, the latest.
    return Evaluation(best.draft, best.review, best.score, best.satisfied, False, tuple(attempts))
