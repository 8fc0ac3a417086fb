"""The one interface of everything that can be a node of a run."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from tenuto.errors import InputError
from tenuto.nodes import Kind, Node, Tree
from tenuto.pricing.limits import Caps
from tenuto.values import Codec, Saved, explain, in_order, jsonable
from tenuto.values.encoding import LooseEncoder

if TYPE_CHECKING:
    from tenuto.execution.scope import Scope
    from tenuto.models.model import Model


class Runnable(ABC):
    kind: ClassVar[Kind]
    name: str
    caps: Caps = Caps()
    """The budget of each invocation."""
    make_deps: Callable[..., Any] | None = None
    rebuilds_deps = False
    """Whether `make_deps` takes the context, and so may stand in for deps that were passed."""
    allows_clock = False
    """Whether a nested call to it is the same call on a replay that reads a later time."""
    output_codec: Codec[Any] = Codec()

    @cached_property
    def token(self) -> str:
        """Tells this very object from every other, in any process."""
        return secrets.token_hex(8)

    @abstractmethod
    async def execute(self, scope: Scope, input: Any) -> Any:
        """Do the work. It may be called again for the same node, and its children then replay.

        A result that holds the user's own values is returned as `Saved`.
        """

    def accept(self, input: Any) -> Saved:
        """Check an input, and return the form in which to store it."""
        return Saved(in_order(jsonable(input), input))

    def compared_input(self, input: Any) -> tuple[Any, list[Any]]:
        """JSON data that is equal for the same input, and the parts that it does not describe."""
        if isinstance(input, Saved):
            return [input.data, (input.exact or {}).get("value")], []
        encoder = LooseEncoder(allow_secrets=True)
        return encoder.encode(self.unwrap(input)), encoder.hidden

    def unwrap(self, input: Any) -> Any:
        """The caller's own value, where a call wraps it in more."""
        return input

    def traits(self) -> tuple[Any, ...]:
        """What could make it behave unlike another of its name."""
        return tuple(self.parts().values())

    def listed_parts(self) -> Mapping[str, Any] | None:
        """Its parts' traits by name, if a function of the user's lists them for each caller."""
        return None

    async def build_deps(self, scope: Scope) -> Any:
        """Call `make_deps`."""
        return None

    def save_output(self, value: Any, *, is_valid: bool = False) -> Saved:
        """Raises `InputError` for a value that is not of the declared type or cannot be saved."""
        what, codec = f"The output of {self.name!r}", self.output_codec
        try:
            return codec.store(value if is_valid else codec.validate(value), what)
        except ValidationError as error:
            raise InputError(f"{what} is not of its declared type: {explain(error)}.") from None

    def restore_input(self, node: Node) -> Any:
        return node.given

    def restore(self, tree: Tree, node: Node) -> Any:
        """The typed output of a completed node."""
        return self.output_codec.restore(node.saved_output)

    def parts(self) -> Mapping[str, Runnable]:
        """What it may run as children, by the name of their nodes."""
        return {}

    def has_hidden_part(self, name: str) -> bool:
        """Whether this may name a child that shows only while it runs."""
        return False

    async def prepare(self, model: str | Model | None) -> None:  # noqa: B027
        """Raise `ConfigError` now for anything that would otherwise fail after money is spent."""

    def check_shape(self, tree: Tree, node: Node) -> None:  # noqa: B027
        """Raise `Changed` if what this unfinished node has done cannot be continued."""

    def check_answer(self, wait: Node, answer: Saved) -> None:  # noqa: B027
        """Raise `ValidationError` or `InputError` if this does not answer a wait that it opened."""

    def awaits(self, event: str) -> Codec[Any] | None:
        """The type of payload that it takes for this event."""
        return None

    async def execute_branch(self, scope: Scope, step: Node, branch: Node) -> Any:
        """Run one queued branch of one of its steps, on a worker."""
        raise NotImplementedError


def reachable(*roots: Runnable) -> Iterator[Runnable]:
    """These and all that they may run, once each."""
    seen: dict[int, Runnable] = {}
    stack = list(reversed(roots))
    while stack:
        runnable = stack.pop()
        if id(runnable) not in seen:
            seen[id(runnable)] = runnable
            yield runnable
            stack.extend(reversed(list(runnable.parts().values())))


async def prepare_all(root: Runnable, model: str | Model | None) -> None:
    for runnable in reachable(root):
        await runnable.prepare(model)
