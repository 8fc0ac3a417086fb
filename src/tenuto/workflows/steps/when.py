"""`when`: take one of two branches, by a condition."""

from collections.abc import Callable
from typing import Any

from tenuto.errors import ConfigError
from tenuto.estimates.worst_case import Estimator, WorstCase
from tenuto.execution.scope import Scope
from tenuto.nodes import Kind, paths
from tenuto.workflows.control import decide_whether, estimate_step, run_step
from tenuto.workflows.flowchart import CHOICE, Drawn, Flowchart
from tenuto.workflows.state import State
from tenuto.workflows.step import Step
from tenuto.workflows.steps.choice import Choice, one_per_name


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
        self.steps = one_per_name(self.alternatives, repr(name))

    async def execute(self, scope: Scope, input: Any) -> Any:
        branch = self.branch_for(
            await decide_whether(scope, paths.CHOICE, self.condition, scope.state)
        )
        return await run_step(scope, branch) if branch else None

    def branch_for(self, decision: bool) -> Step | None:
        return self.then if decision else self.otherwise

    def worst_case(self, tokens: int, estimator: Estimator) -> WorstCase:
        parts = [estimate_step(step, estimator) for step in self.alternatives]
        return self._either(
            parts, self.cost_of_deciding(estimator, self.condition), 0 if self.otherwise else tokens
        )

    def draw(self, chart: Flowchart, title: str) -> Drawn:
        return chart.fork(title, CHOICE, [("yes", self.then), ("no", self.otherwise)])
