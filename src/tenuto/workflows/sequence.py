"""How a workflow runs: its steps in order, each seeing the outputs of those before it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from tenuto.errors import ConfigError, InputError
from tenuto.execution import compatibility
from tenuto.execution.context import Context
from tenuto.execution.runnable import Runnable, reachable
from tenuto.execution.scope import Scope
from tenuto.nodes import Node, Tree, kinds
from tenuto.runs.definition import Definition
from tenuto.values import Saved
from tenuto.workflows.state import Outputs, State
from tenuto.workflows.step import Step
from tenuto.workflows.steps.fan_out import FanOut, Parallel

T = TypeVar("T", covariant=True)


class StepSequence(Definition[T]):
    kind = kinds.WORKFLOW
    steps: Mapping[str, Step] = {}
    needed: frozenset[str] = frozenset()
    """The keys that its templates expect of an input that has no type."""
    modules: tuple[str, ...] = ()
    """Those in which it and its steps are declared."""

    def parts(self) -> Mapping[str, Runnable]:
        return {name: step.runnable for name, step in self.steps.items()}

    def traits(self) -> tuple[Any, ...]:
        return self.make_deps, *self.steps.values()

    async def prepare(self, model: Any) -> None:
        if not self.steps:
            raise ConfigError(
                f"The workflow {self.name!r} has no steps. Each method returns a new workflow: "
                "keep the result of the last one."
            )

    def save_input(self, valid: Any) -> Saved:
        saved = super().save_input(valid)
        data = saved.data
        if missing := sorted(self.needed - set(data if isinstance(data, dict) else ())):
            raise InputError(
                f"A template in {self.name!r} uses {missing[0]!r}, so the input must be a dict "
                "with that key. The whole input is {{ input }}."
            )
        return saved

    def check_for_worker(self, input: Saved) -> None:
        if (input.exact or {}).get("classes"):
            functions = (getattr(part, "function", None) for part in reachable(self))
            modules = {*self.modules, *(getattr(each, "__module__", "") for each in functions)}
            what = f"The input of {self.name!r}"
            self._codec.store(self._codec.restore(input), what, sorted(filter(None, modules)))

    async def execute(self, scope: Scope, input: Any) -> Any:
        scope.node.detail.steps = len(self.steps)
        for step in self.steps.values():
            scope.state = self._state(scope, before=step.name)
            await step.run(scope)
        return self.restore(scope.tree, scope.node)

    async def execute_branch(self, scope: Scope, step: Node, branch: Node) -> Any:
        fan_out = compatibility.part_for(self, step)
        compatibility.check_kind(fan_out, step)
        compatibility.part_for(fan_out, branch)
        assert isinstance(fan_out, FanOut)
        scope = replace(scope, node=step, state=self._state(scope, before=step.name))
        return await (await fan_out.branches(scope))[branch.segment]()

    def restore(self, tree: Tree, node: Node) -> Any:
        return self._latest(tree, node, tree.declared_children(node))

    def check_shape(self, tree: Tree, node: Node) -> None:
        compatibility.check_order(self, tree, node, self.steps)
        compatibility.check_nothing_added(tree, node, self.steps)

    def restore_input(self, node: Node) -> Any:
        return self._codec.restore(node.saved_input)

    def _latest(self, tree: Tree, node: Node, done: list[Node]) -> Any:
        for step in reversed(done):
            if not tree.passes_through(step):
                return compatibility.restore_part(self, tree, step)
        return self.restore_input(node)

    def _state(self, scope: Scope, before: str) -> State:
        tree, node = scope.tree, scope.node
        begun = tree.declared_children(node)
        done = list(takewhile(lambda step: step.name != before, begun))
        readers: dict[str, Callable[[], Any]] = {}
        names: dict[int, str] = {}
        for position, saved in enumerate(done, 1):
            step = self.steps[saved.name]
            readers[step.name] = partial(self._latest, tree, node, done[:position])
            names[id(step.target)] = step.name
            if isinstance(parallel := step.runnable, Parallel):
                for branch in tree.declared_children(saved):
                    readers[branch.name] = partial(parallel.output_of, tree, branch)
                names |= {id(branch.target): name for name, branch in parallel.steps.items()}
        previous = partial(self._latest, tree, node, done)
        return State(
            Outputs(readers), partial(self.restore_input, node), previous, Context(scope), names
        )
