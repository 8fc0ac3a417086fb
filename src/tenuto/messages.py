"""What is said to and by a model, in the form that the journal stores."""

from __future__ import annotations

import mimetypes
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, with_config

from tenuto.errors import InputError
from tenuto.usage import Usage
from tenuto.values import Codec

OUTPUT_TOOL = "final_result"
"""The tool through which a model may give a structured answer."""

MAX_MESSAGE_BYTES = 32_000_000
"""The most that one input, prompt or result may take as JSON."""


@with_config(ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclass(frozen=True)
class Attachment:
    """An image or document in a prompt."""

    data: bytes = field(repr=False)
    media_type: str
    kind: Literal["attachment"] = "attachment"

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        media_type, _ = mimetypes.guess_type(path)
        if media_type is None:
            raise InputError(
                f"Cannot tell what kind of file {path} is. Use Attachment(data, media_type=...)."
            )
        if Path(path).stat().st_size > MAX_MESSAGE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_MESSAGE_BYTES:,} bytes.")
        return cls(Path(path).read_bytes(), media_type)


@dataclass(frozen=True)
class Citation:
    """A source behind an answer."""

    source: str | None = None
    title: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Text:
    text: str
    citations: tuple[Citation, ...] = ()
    native: dict[str, Any] | None = None
    """What only the provider understands and wants back, such as ids and """
    kind: Literal["text"] = "text"


@dataclass(frozen=True)
class Reasoning:
    text: str
    native: dict[str, Any] | None = None
    kind: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str = ""
    """As the model wrote them, which need not be valid JSON."""
    id: str = ""
    native: dict[str, Any] | None = None
    kind: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True)
class Prompt:
    """A user's message."""

    content: tuple[str | Attachment, ...]
    is_from_loop: bool = False
    """Added by the agent's loop, as a re-ask is, and not part of its input."""
    kind: Literal["prompt"] = "prompt"

    @property
    def text(self) -> str:
        return "\n".join(item for item in self.content if isinstance(item, str))


@dataclass(frozen=True)
class Reply:
    """A model's message."""

    parts: tuple[Annotated[Text | Reasoning | ToolCall, Discriminator("kind")], ...]
    finish: Literal["stop", "length", "filtered"] = "stop"
    usage: Usage | None = None
    """None where the provider reported none."""
    native: dict[str, Any] | None = None
    kind: Literal["reply"] = "reply"

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "\n\n".join(p.text for p in self.parts if isinstance(p, Reasoning) and p.text)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def citations(self) -> list[Citation]:
        return [c for part in self.parts if isinstance(part, Text) for c in part.citations]


@dataclass(frozen=True)
class ToolResult:
    """The answer to one `ToolCall`."""

    call_id: str
    name: str
    content: Any = None
    """Plain JSON data."""
    is_error: bool = False
    kind: Literal["tool_result"] = "tool_result"


Message = Prompt | Reply | ToolResult


@dataclass(frozen=True)
class ToolSpec:
    """A tool as a model sees it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One call to a model."""

    messages: tuple[Message, ...]
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output: dict[str, Any] | None = None
    """The JSON Schema of an object. The answer comes as a call to `OUTPUT_TOOL`, or as text."""
    allow_tools: bool = True
    """False forbids `tools`, which stay listed because the history refers to them."""
    max_tokens: int = 4096
    timeout: float = 300
    cache: bool = False
    """Whether this prefix is likely to be sent again."""


# To and from the journal's JSON. A codec builds its validators when it is first used.
MESSAGES = Codec[Message](Message)
REPLIES = Codec[Reply](Reply)
REQUESTS = Codec[Request](Request)
TOOL_RESULTS = Codec[ToolResult](ToolResult)
