"""A wait as the card on which it is answered."""

import time
from dataclasses import dataclass

from tenuto.journal.queries.browsing import ListedRun
from tenuto.nodes import Node
from tenuto.runs.views import Wait
from tenuto.web.dashboard import forms
from tenuto.web.dashboard.formats import visible
from tenuto.web.dashboard.values import in_full

_LONGEST_EDITABLE = 20_000


@dataclass(frozen=True)
class Card:
    node: Node
    wait: Wait
    run: ListedRun | None
    """Given where the card is shown away from its run."""

    @classmethod
    def of(cls, node: Node, run: ListedRun | None = None) -> "Card":
        return cls(node, Wait.of(node), run)

    @property
    def source(self) -> dict[str, str | int]:
        return {"id": self.node.run_id, "node": self.node.path, "attempt": self.node.attempt}

    @property
    def fields(self) -> list[forms.Field]:
        return forms.fields_of(None if self.wait.kind == "outcome" else self.wait.schema)

    @property
    def editable_arguments(self) -> str | None:
        text = visible(in_full(self.wait.arguments))
        return text if len(text) <= _LONGEST_EDITABLE else None

    @property
    def is_overdue(self) -> bool:
        return self.node.deadline is not None and self.node.deadline <= time.time()
