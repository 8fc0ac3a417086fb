"""Tools that are known only once something has been connected to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from tenuto.agents.tools.base import BaseTool


class Toolset(ABC):
    name: str

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Sequence[BaseTool]]:
        """The tools, each named `<name>_...`, and usable until the block ends."""
