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
    """A text to store in a knowledge base. An invalid field raises `InputError`."""

    id: str
    """Unique within the base. Citations give it as their source, so a path or URL suits."""
    text: str = field(repr=False)
    """Plain text or Markdown, of up to 10,000,000 characters."""
    _: KW_ONLY
    title: str | None = None
    """Shown with each passage and citation. Up to 1,000 characters."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Values for `where=` to filter on, up to 64,000 bytes as JSON. No model sees them."""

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
    """The id of the document that it is part of."""
    position: int
    """Its place among that document's chunks, from 0."""
    text: str
    """The chunk itself."""
    title: str | None
    """The document's title."""
    metadata: dict[str, Any]
    """The document's metadata."""
    score: float
    """Cosine similarity to the query: 1 at best."""

    @property
    def citation(self) -> Citation:
        """The passage in the form that `run.citations` holds."""
        return Citation(self.document, self.title, self.text)


@dataclass(frozen=True)
class Added:
    """What one call to `KnowledgeBase.add` did."""

    new: int
    """How many documents had an id that was not stored yet."""
    replaced: int
    """How many took the place of a different document with the same id."""
    unchanged: int
    """How many were already stored just as they were given."""
    embedded: int
    """How many chunks were sent to the embedder."""
    cost: Decimal = Decimal(0)
    """The dollars spent on embedding."""
    run_id: str | None = None
    """The run whose journal has the calls, if any were metered."""


def checked_text(text: object, what: str, longest: int) -> str:
    """Check a text, drop what a database cannot store, and normalise its line endings."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > longest:
        raise InputError(f"{what} has {len(text):,} characters, and the limit is {longest:,}.")
    text = clean_text(text).removeprefix("\ufeff").replace("\0", "")
    return text.replace("\r\n", "\n").replace("\r", "\n")
