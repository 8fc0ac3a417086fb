"""The workflow builder."""

from __future__ import annotations

import copy
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, overload

from typing_extensions import TypeForm, TypeVar

from tenuto.checks import Duration
from tenuto.errors import ConfigError
from tenuto.execution.hooks import Hook
from tenuto.pricing.limits import Budgets
from tenuto.runs.definition import Definition
from tenuto.values.imports import calling_module
from tenuto.workflows.sequence import StepSequence
from tenuto.workflows.state import State
from tenuto.workflows.step import PromptLike, Source, Step, StepLike, as_step
from tenuto.workflows.steps.choice import Route, When
from tenuto.workflows.steps.debate import Debate, DebateResult
from tenuto.workflows.steps.evaluate import Evaluate, Evaluation
from tenuto.workflows.steps.fan_out import Map, Parallel
from tenuto.workflows.steps.waits import NO_DEFAULT, AwaitEvent, AwaitHuman, Sleep
from tenuto.workflows.templates import Known

T = TypeVar("T", default=Any, covariant=True)
U = TypeVar("U", default=Any)

_RESULTS = {Evaluate.kind: Evaluation, Debate.kind: DebateResult}


class Workflow(StepSequence[T]):
    """Steps that run in order. Its output is its last step's.

    Each method returns a new workflow with one more step, and leaves this one as it is.
    """

    def __init__(
        self,
        name: str,
        *,
        input: Any = None,
        description: str = "",
        budget: Budgets = None,
        deps: Callable[..., Any] | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        super().__init__(
            name, description=description, input=input, budget=budget, deps=deps, hooks=hooks
        )
        self._known = Known(input, previous=input)
        self.modules = (calling_module(),)

    @overload
    def step(
        self,
        target: Definition[U],
        prompt: PromptLike = None,
        *,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[U]: ...
    @overload
    def step(
        self,
        target: Callable[..., Awaitable[U]],
        prompt: PromptLike = None,
        *,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[U]: ...
    @overload
    def step(
        self,
        target: Callable[..., U],
        prompt: PromptLike = None,
        *,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[U]: ...
    @overload
    def step(
        self,
        target: StepLike,
        prompt: PromptLike = None,
        *,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[Any]: ...
    def step(
        self,
        target: StepLike,
        prompt: PromptLike = None,
        *,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[Any]:
        """Run an agent, workflow, tool or function. With no prompt, it gets the previous output."""
        unnamed = self._free_name("function")
        return self._then(as_step(target, prompt, name, label, budget, lambda_name=unnamed))

    def route(
        self,
        key: Callable[[State], Any],
        branches: Mapping[Any, StepLike],
        prompt: PromptLike = None,
        *,
        default: StepLike | None = None,
        name: str | None = None,
        label: str | None = None,
    ) -> Workflow[Any]:
        """Run the branch that `key` picks. With no prompt, it gets the workflow's input."""
        if not isinstance(branches, Mapping):
            raise ConfigError('The branches of a route are a dict, as in {"billing": billing}.')
        steps = {
            value: as_step(branch, prompt, lambda_name=f"branch_{number}")
            for number, (value, branch) in enumerate(branches.items(), 1)
        }
        fallback = None if default is None else as_step(default, prompt, lambda_name="default")
        route = Route(name or self._free_name("route"), key, steps, fallback)
        return self._then(Step(route, label=label))

    def when(
        self,
        condition: Callable[[State], Any],
        then: StepLike,
        otherwise: StepLike | None = None,
        *,
        name: str | None = None,
        label: str | None = None,
    ) -> Workflow[Any]:
        """Run one of two branches. If there is none to run, the previous output carries on."""
        other = None if otherwise is None else as_step(otherwise, lambda_name="otherwise")
        name = name or self._free_name("when")
        when = When(name, condition, as_step(then, lambda_name="then"), other)
        return self._then(Step(when, label=label))

    def parallel(
        self,
        *branches: StepLike,
        concurrency: int | None = None,
        collect_failures: bool = False,
        queue: str | None = None,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[dict[str, Any]]:
        """Run branches side by side. Later steps see each one's output under its own name."""
        parallel = Parallel(
            name or self._free_name("parallel"),
            [as_step(branch) for branch in branches],
            concurrency=concurrency,
            collect_failures=collect_failures,
            queue=queue,
        )
        return self._then(Step(parallel, label=label, budget=budget))

    def map(
        self,
        body: StepLike,
        prompt: PromptLike = None,
        *,
        over: Callable[[State], Iterable[Any]] | None = None,
        max_items: int = 100,
        concurrency: int | None = None,
        collect_failures: bool = False,
        queue: str | None = None,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[list[Any]]:
        """Run `body` on each item of a list, by default the previous output. Order is kept.

        Eight items run at a time unless `concurrency` says otherwise, or workers set the pace.
        """
        step = as_step(body, prompt)
        fan_out = Map(
            name or self._free_name(step.name),
            step,
            over,
            max_items,
            concurrency=8 if concurrency is None and queue is None else concurrency,
            collect_failures=collect_failures,
            queue=queue,
        )
        return self._then(Step(fan_out, label=label, budget=budget))

    def evaluate(
        self,
        generator: StepLike,
        prompt: PromptLike = None,
        *,
        evaluator: StepLike | None = None,
        until: Callable[[Any], Any] | None = None,
        max_iterations: int = 3,
        score: Callable[[Any], float] | None = None,
        revise: PromptLike = None,
        first: str | None = None,
        skip: Callable[[State], Any] | None = None,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[Evaluation[Any]]:
        """Draft, review and revise. With no evaluator, each draft is its own review.

        Args:
            until: Whether a review is good enough. The default reads its `approved`.
            score: Ranks the drafts if none is. The default reads the review's `score`.
            revise: The prompt for each draft after the first. The default has all the feedback.
            first: The name of an earlier step whose output is the first draft.
            skip: If this holds of the state, the first draft stands without review.
        """
        evaluate = Evaluate(
            name or self._free_name("evaluate"),
            as_step(generator, prompt, lambda_name="generator"),
            None if evaluator is None else as_step(evaluator, lambda_name="evaluator"),
            first=first,
            until=until,
            score=score,
            skip=skip,
            max_iterations=max_iterations,
            revise=Source.of(revise),
        )
        return self._then(Step(evaluate, label=label, budget=budget))

    def debate(
        self,
        speakers: Sequence[StepLike] | Mapping[str, StepLike],
        topic: PromptLike = None,
        *,
        judge: StepLike,
        until: Callable[[Any], Any] | None = None,
        max_rounds: int = 3,
        window: int | None = None,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> Workflow[DebateResult[Any]]:
        """Speakers argue in turn, and the judge rules after each round.

        Args:
            until: Whether a ruling settles it. The default reads its `converged`.
            window: How many of the latest speeches a speaker sees. The judge sees all.
        """
        if isinstance(speakers, Mapping):
            steps = [as_step(speaker, name=key) for key, speaker in speakers.items()]
        elif isinstance(speakers, Sequence):
            steps = [as_step(speaker) for speaker in speakers]
        else:
            raise ConfigError("The speakers of a debate are a list, or a dict by name.")
        debate = Debate(
            name or self._free_name("debate"),
            steps,
            as_step(judge, lambda_name="judge"),
            topic=Source.of(topic),
            until=until,
            max_rounds=max_rounds,
            window=window,
        )
        return self._then(Step(debate, label=label, budget=budget))

    def await_human(
        self,
        name: str,
        *,
        reason: PromptLike = None,
        schema: TypeForm[U] = Any,
        timeout: Duration | None = None,
        default: Any = NO_DEFAULT,
        label: str | None = None,
    ) -> Workflow[U]:
        """Wait for `run.resume`. At the timeout, `default` is the answer, or else the run fails."""
        wait = AwaitHuman(name, Source(reason or name), schema, timeout, default)
        return self._then(Step(wait, label=label))

    def await_event(
        self,
        event: str,
        *,
        schema: TypeForm[U] = Any,
        timeout: Duration | None = None,
        default: Any = NO_DEFAULT,
        name: str | None = None,
        label: str | None = None,
    ) -> Workflow[U]:
        """Wait for `run.send`. The step for "payment.confirmed" is named `payment_confirmed`."""
        name = name or self._free_name(re.sub(r"[^A-Za-z0-9_]", "_", str(event)))
        wait = AwaitEvent(name, event, schema=schema, timeout=timeout, default=default)
        return self._then(Step(wait, label=label))

    def sleep(
        self,
        duration: Duration | Callable[[State], Any],
        *,
        name: str | None = None,
        label: str | None = None,
    ) -> Workflow[T]:
        """Wait for a time. A function may also return a `datetime` to wait until."""
        return self._then(Step(Sleep(name or self._free_name("sleep"), duration), label=label))

    def _free_name(self, name: str) -> str:
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        return next(each for each in candidates if each not in self._known.outputs)

    def _then(self, step: Step) -> Workflow[Any]:
        needed = step.check(self._known)
        outputs = dict(self._known.outputs)
        branches = step.runnable.steps.values() if isinstance(step.runnable, Parallel) else ()
        may_fail = isinstance(step.runnable, Parallel) and step.runnable.collect_failures
        previous = self._known.previous if isinstance(step.runnable, Sleep) else _type_of(step)
        types = [
            (step.name, previous),
            *((b.name, Any if may_fail else _type_of(b)) for b in branches),
        ]
        for name, annotation in types:
            if name in outputs:
                raise ConfigError(
                    f"Two steps in {self.name!r} are named {name!r}. Give one a name=."
                )
            outputs[name] = annotation
        longer = copy.copy(self)
        longer.steps = {**self.steps, step.name: step}
        longer.needed = self.needed | needed
        longer._known = Known(self._known.input, outputs, previous=previous)
        return longer


def _type_of(step: Step) -> Any:
    if isinstance(step.runnable, Workflow):
        return step.runnable._known.previous
    return _RESULTS.get(step.runnable.kind, step.runnable.output_codec.annotation)
