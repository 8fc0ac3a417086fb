"""`route` and `when`: take one of several branches, and record which."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from tenuto.errors import ConfigError, InputError
from tenuto.execution import compatibility
from tenuto.execution.decisions import decide, holds
from tenuto.execution.halts import Changed
from tenuto.execution.scope import Scope
from tenuto.nodes import Kind, Node, Tree, kinds
from tenuto.values import as_text
from tenuto.workflows.state import State
from tenuto.workflows.step import Control, Step, named_steps
from tenuto.workflows.templates import Known

DECISION = "decision:1"


class Choice(Control):
    alternatives: list[Step]

    def check(self, known: Known) -> set[str]:
        return set().union(*(step.check(known) for step in self.alternatives))

    @abstractmethod
    def branch_for(self, decision: Any) -> Step | None: ...

    def check_shape(self, tree: Tree, node: Node) -> None:
        decision = tree.child(node, DECISION)
        for begun in tree.declared_children(node):
            compatibility.part_for(self, begun)
            branch = decision and self.branch_for(decision.result)
            if branch is None or branch.name != begun.name:
                raise Changed(
                    f"{compatibility.title(begun)} has begun, and its decision now leads elsewhere"
                )

    def restore(self, tree: Tree, node: Node) -> Any:
        taken = tree.declared_children(node)
        return self.output_of(tree, taken[0]) if taken else None


class Route(Choice):
    kind = Kind("route")

    def __init__(
        self,
        name: str,
        key: Callable[[State], Any],
        branches: Mapping[Any, Step],
        default: Step | None,
    ) -> None:
        if not callable(key) or not branches:
            raise ConfigError(
                f"The route {name!r} needs a function of the state and a dict of branches, "
                'as in route(lambda s: s[classify].category, {"billing": billing}).'
            )
        self.name = name
        self.key = key
        self.branches = {as_text(value): step for value, step in branches.items()}
        self.default = default
        self.alternatives = [*branches.values(), *filter(None, [default])]
        self.steps = _one_per_name(self.alternatives, f"the route {name!r}")

    async def execute(self, scope: Scope, input: Any) -> Any:
        async def choose(inner: Scope) -> str:
            key = as_text(await inner.call(self.key, scope.state))
            self._branch(key)
            return key

        branch = self._branch(await decide(scope, DECISION, choose))
        # The step before a route is usually its classifier, whose output is no use to a branch.
        if branch.runnable.kind == kinds.FUNCTION:
            return await branch.run(scope)
        return await branch.run(scope, default=scope.state.input)

    def branch_for(self, decision: str) -> Step | None:
        return self.branches.get(decision, self.default)

    def _branch(self, key: str) -> Step:
        if (branch := self.branch_for(key)) is None:
            raise InputError(
                f"The route {self.name!r} has no branch for {key!r:.80}. "
                f"It has: {', '.join(self.branches)}. Add one, or a default=."
            )
        return branch


class When(Choice):
    kind = Kind("when")

    def __init__(
        self, name: str, condition: Callable[[State], Any], then: Step, otherwise: Step | None
    ) -> None:
        if not callable(condition):
            raise ConfigError(f"The condition of {name!r} must be a function of the state.")
        self.name = name
        self.condition = condition
        self.then = then
        self.otherwise = otherwise
        self.alternatives = [then, *filter(None, [otherwise])]
        self.steps = _one_per_name(self.alternatives, repr(name))

    async def execute(self, scope: Scope, input: Any) -> Any:
        branch = self.branch_for(await holds(scope, DECISION, self.condition, scope.state))
        return await branch.run(scope) if branch else None

    def branch_for(self, decision: bool) -> Step | None:
        return self.then if decision else self.otherwise


def _one_per_name(steps: list[Step], where: str) -> dict[str, Step]:
    """Only one branch runs, so several may hold the same agent under its name."""
    distinct = {(step.name, id(step.target)): step for step in steps}
    return named_steps(distinct.values(), where)
