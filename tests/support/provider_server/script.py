"""What a test's `respond` function is given, and what it may return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Call(NamedTuple):
    name: str
    arguments: Any = None
    """Data, or a string to send as it is in the formats that carry arguments as text."""
    id: str | None = None
    """None for a fresh id."""


class Result(NamedTuple):
    call_id: str
    name: str
    content: str
    is_error: bool = False


@dataclass
class Heard:
    """One message of a request. Tool results belong to a user message."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    files: list[tuple[str, bytes]] = field(default_factory=list)
    """Media types and contents."""
    signatures: list[str] = field(default_factory=list)
    """Of reasoning that was sent back."""


@dataclass
class Seen:
    """A request, the same in every format."""

    format: str
    model: str
    instructions: str
    messages: list[Heard]
    schemas: dict[str, Any]
    """Every tool's parameters by name, the output tool included."""
    tools_allowed: bool
    """Whether a tool other than the output tool may be called."""
    native_schema: dict[str, Any] | None
    stream: bool
    max_tokens: int | None
    body: dict[str, Any] = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    target: str = ""
    """The path and the query."""
    dialect: str = ""
    """Whose version of Chat Completions it was sent to, if not OpenAI's."""
    bytes_per_token: float = 4

    @property
    def prompt(self) -> str:
        return next((m.text for m in self.messages if m.role == "user"), "")

    @property
    def tools(self) -> list[str]:
        return [name for name in self.schemas if name != OUTPUT_TOOL]

    @property
    def tool_results(self) -> list[Result]:
        return [result for message in self.messages for result in message.results]

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return self.schemas.get(OUTPUT_TOOL, self.native_schema)

    @property
    def turn(self) -> int:
        return 1 + sum(message.role == "assistant" for message in self.messages)


@dataclass
class Say:
    """A billed answer. One that needs more than the request's cap ends with "length"."""

    text: str = ""
    calls: Sequence[tuple[Any, ...]] = ()
    """Each as the fields of `Call`."""
    output: Any = None
    """A structured answer, given in whichever way the request asked for."""
    reasoning: str = ""
    hidden_reasoning: int = 0
    """Tokens of further reasoning, which are billed and not shown."""
    citations: Sequence[str | tuple[str, str]] = ()
    """URLs, or URLs with titles."""
    output_tokens: int | None = None
    input_tokens: int | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    delay: float = 0
    chunks: int | Sequence[str] = 3
    """How many pieces to stream the text in, or the pieces themselves in place of `text`."""
    argument_chunks: int = 1
    """How many pieces to stream each call's arguments in. Gemini sends them whole."""
    chunk_delay: float = 0
    cut: int = 0
    """Drop the connection: after this many text chunks (True is one), or unanswered."""
    hang: int = 0
    """Like `cut`, but go silent until the client leaves."""
    end_cleanly: bool = False
    """With `cut`, end the HTTP body properly, as a proxy does."""
    no_usage: bool = False
    filtered: bool = False
    fills_window: bool = False
    """Claude's formats only: stopped because the context window was full."""
    model: str | None = None
    """The model that answers and is billed, if not the one asked for."""
    us_region: bool = False
    """Anthropic only: ran in the United States, for 10% more."""
    edit: Callable[[Any], Any] | None = None
    """Chat Completions only: changes the body, or a stream's list of chunks, in place."""


@dataclass
class Reject:
    """An HTTP error, which is not billed."""

    status: int
    retry_after: float | None = None
    message: str = "The server was told to reject this request."
    code: str | None = None
    """Such as "insufficient_quota"."""


class BadRequest(Exception):
    """What a real provider answers with a 400."""


OUTPUT_TOOL = "final_result"
