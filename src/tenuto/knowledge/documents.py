"""What goes into a knowledge base, and what comes out."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any

from tenuto.checks import check_label
from tenuto.errors import InputError
from tenuto.knowledge.filters import checked_metadata
from tenuto.messages import Citation
from tenuto.values import clean_text

MAX_DOCUMENT_CHARACTERS = 10_000_000
MAX_TITLE_CHARACTERS = 1000


@dataclass(frozen=True)
class Document:
    """`id` is its source in citations, so a path or URL makes a good one."""

    id: str
    text: str = field(repr=False)
    _: KW_ONLY
    title: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = f"the document {check_label(self.id, 'A document id')!r}"
        text = checked_text(self.text, f"The text of {name}", MAX_DOCUMENT_CHARACTERS)
        vars(self).update(text=text, metadata=checked_metadata(self.metadata, name))
        if self.title is not None:
            title = checked_text(self.title, f"The title of {name}", MAX_TITLE_CHARACTERS)
            vars(self).update(title=title)


@dataclass(frozen=True)
class Passage:
    """A chunk that a search found."""

    document: str
    """Its document's id."""
    position: int
    """Among that document's chunks, from 0."""
    text: str
    title: str | None
    metadata: dict[str, Any]
    score: float
    """Cosine similarity to the query: 1 at best."""

    @property
    def citation(self) -> Citation:
        return Citation(self.document, self.title, self.text)


@dataclass(frozen=True)
class Added:
    """What one `add` did."""

    new: int
    replaced: int
    unchanged: int
    embedded: int
    """How many chunks needed the model."""
    cost: Decimal = Decimal(0)
    run_id: str | None = None
    """The run whose journal has the calls, if any were metered."""


def checked_text(text: object, what: str, longest: int) -> str:
    """Text that both databases can store, the same whichever editor saved it."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > longest:
        raise InputError(f"{what} has {len(text):,} characters, and the limit is {longest:,}.")
    text = clean_text(text).removeprefix("\ufeff").replace("\0", "")
    return text.replace("\r\n", "\n").replace("\r", "\n")
