"""A step: something to run, the prompt to give it, and the name that its output goes under."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tenuto.checks import check_name
from tenuto.errors import ConfigError, InputError
from tenuto.execution import branches, compatibility
from tenuto.execution.runnable import Runnable
from tenuto.execution.scope import Scope
from tenuto.execution.signatures import name_of
from tenuto.nodes import Detail, Node, Tree, paths
from tenuto.pricing.limits import Budgets, Caps
from tenuto.values import drained
from tenuto.workflows.rendering import handed_on
from tenuto.workflows.state import State
from tenuto.workflows.steps.function import Function, NoInput
from tenuto.workflows.templates import Known, Template

Target = Runnable | Callable[..., Any]
PromptLike = str | Callable[[State], Any] | None


class Source:
    """Where a step's input comes from: a template, or a function of the state."""

    def __init__(self, prompt: str | Callable[[State], Any]) -> None:
        if not (isinstance(prompt, str) or callable(prompt)):
            raise ConfigError(f"A prompt is a template or a function of the state, not {prompt!r}.")
        self.template = Template(prompt) if isinstance(prompt, str) else None
        self._prompt = prompt

    @classmethod
    def of(cls, prompt: PromptLike) -> Source | None:
        return None if prompt is None else cls(prompt)

    def check(self, known: Known) -> set[str]:
        return self.template.check(known) if self.template else set()

    def traits(self) -> tuple[Any, ...]:
        return (self._prompt,)

    async def value(self, scope: Scope, state: State) -> Any:
        if self.template:
            return self.template.render(state)
        return drained(await scope.call(self._prompt, state))  # type: ignore[arg-type]


class _Unstartable(Runnable):
    """Fails in the place of a step that has no usable input, so that the failure is that step's."""

    def __init__(self, step: Runnable, error: Exception) -> None:
        self.kind = step.kind  # type: ignore[misc]
        self._error = error

    async def execute(self, scope: Scope, input: Any) -> Any:
        raise self._error


class Step:
    """Runs an agent, a workflow, a tool or a function.

    With no `prompt`, it gets the output of the step before it.
    """

    def __init__(
        self,
        target: Target,
        prompt: PromptLike = None,
        *,
        name: str | None = None,
        label: str | None = None,
        budget: Budgets = None,
    ) -> None:
        if not (isinstance(target, Runnable) or callable(target)):
            raise ConfigError(f"A step runs an agent, a workflow or a function, not {target!r}.")
        own_name = target.name if isinstance(target, Runnable) else name_of(target)
        if own_name == "<lambda>":
            own_name = name or "function"
        self.name = check_name(name or own_name, "A step")
        self.target = target
        self.runnable = target if isinstance(target, Runnable) else Function(target, self.name)
        self.source = Source.of(prompt)
        self.label = label
        self.caps = self.runnable.caps.under(Caps.of(budget))

    def check(self, known: Known) -> set[str]:
        """Raises `ConfigError` for a bad reference. Returns what an untyped input must supply."""
        needed = self.source.check(known) if self.source else set()
        if isinstance(self.runnable, Function):
            self.runnable.follows([known.input, *known.outputs.values()])
        return needed | (
            self.runnable.check(known) if isinstance(self.runnable, Control) else set()
        )

    def traits(self) -> tuple[Any, ...]:
        return self.name, self.source, self.runnable

    def with_source(self, source: Source | None) -> Step:
        other = copy.copy(self)
        other.source = source
        return other

    async def run(
        self,
        scope: Scope,
        segment: str | None = None,
        default: Any = NoInput,
        *,
        queue: str | None = None,
        **local: Any,
    ) -> Any:
        """`default` is the input if there is no prompt. `local` adds to the state."""
        path = paths.join(scope.path, segment or self.name)
        state = replace(scope.state, local={**scope.state.local, **local})
        saved = scope.tree.get(path)
        notes = Detail({"label": self.label}) if self.label else None
        enter = partial(scope.enter_at, path, name=self.name, notes=notes, state=state)
        try:
            input = await self._input(scope, state, default) if self._needs_input(saved) else None
        except Exception as error:
            return await enter(_Unstartable(self.runnable, error), None)
        try:
            if queue and not scope.walk.host.stop_before:  # A worker would not stop there.
                return await branches.enter_on_worker(
                    scope, path, self.runnable, input, queue, self.name
                )
            return await enter(self.runnable, input, caps=self.caps)
        except InputError as error:
            if scope.tree.get(path) is not saved:
                raise
            return await enter(_Unstartable(self.runnable, error), None)

    def _needs_input(self, saved: Node | None) -> bool:
        """A step that has begun reads its saved input. A function also needs the types."""
        if saved is None or saved.reopened:
            return True
        return isinstance(self.runnable, Function) and not saved.is_settled

    async def _input(self, scope: Scope, state: State, default: Any) -> Any:
        if self.source:
            return handed_on(await self.source.value(scope, state))
        if isinstance(self.runnable, Control):
            return None
        if default is NoInput and not isinstance(self.runnable, Function):
            return handed_on(state.previous)
        return default


StepLike = Step | Target


def as_step(
    step: StepLike,
    prompt: PromptLike = None,
    name: str | None = None,
    label: str | None = None,
    budget: Budgets = None,
    *,
    lambda_name: str | None = None,
) -> Step:
    """A `Step` keeps its own prompt and label. `lambda_name` names a function that has no name."""
    if not isinstance(step, Step):
        is_lambda = getattr(step, "__name__", "") == "<lambda>"
        name = name or (lambda_name if is_lambda else None)
        return Step(step, prompt, name=name, label=label, budget=budget)
    renamed = Step(step.target, name=name or step.name, label=step.label or label)
    renamed.source, renamed.caps = (
        step.source or Source.of(prompt),
        step.caps.under(Caps.of(budget)),
    )
    return renamed


def named_steps(steps: Iterable[Step], where: str) -> dict[str, Step]:
    named: dict[str, Step] = {}
    for step in steps:
        if step.name in named:
            raise ConfigError(f"Two steps in {where} are named {step.name!r}. Give one a name=.")
        named[step.name] = step
    return named


class Control(Runnable):
    """A step that runs other steps, or waits."""

    steps: Mapping[str, Step] = {}
    sources: tuple[Source | None, ...] = ()
    local: tuple[str, ...] = ()
    """The names that it adds to its steps' state."""

    def parts(self) -> Mapping[str, Runnable]:
        return {name: step.runnable for name, step in self.steps.items()}

    def check(self, known: Known) -> set[str]:
        inner = replace(known, local=self.local)
        return set().union(
            *(source.check(known) for source in self.sources if source),
            *(step.check(inner) for step in self.steps.values()),
        )

    def traits(self) -> tuple[Any, ...]:
        settings = (v for v in vars(self).values() if callable(v) or isinstance(v, str | int))
        return *self.steps.values(), *self.sources, *settings

    def output_of(self, tree: Tree, child: Node) -> Any:
        return compatibility.restore_part(self, tree, child)
