"""What a tool or function may know about the run that it is in."""

from collections.abc import Mapping
from typing import Any, Generic

from typing_extensions import TypeVar

from tenuto.execution.scope import Scope
from tenuto.messages import Citation
from tenuto.nodes import digest
from tenuto.values import jsonable

DepsT = TypeVar("DepsT", default=Any, covariant=True)


class Context(Generic[DepsT]):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def deps(self) -> DepsT:
        deps: DepsT = self._scope.deps
        return deps

    @property
    def run_id(self) -> str:
        return self._scope.node.run_id

    @property
    def path(self) -> str:
        return self._scope.path

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._scope.walk.run.metadata

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, and different for every other call."""
        return digest(f"{self.run_id}\n{self.path}")

    def cite(self, *sources: Citation) -> None:
        """Add to `run.citations`."""
        node = self._scope.node
        known = list(node.detail.citations)
        node.detail.citations = known + [s for s in jsonable(sources) if s not in known]
