"""What is said to and by a model, in the form that the journal stores.

A class's `kind` field tells it from the others in JSON, and is never passed. The docstrings of
`Attachment` and `Citation` also describe them to a model, in the schema of a tool or an output.
"""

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
    """The file's content."""
    media_type: str
    """Its MIME type, such as "image/png" or "application/pdf"."""
    kind: Literal["attachment"] = "attachment"

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        """Read a file as an attachment.

        Args:
            path: The file. Its extension gives the media type.

        Raises:
            InputError: The extension is unknown, or the file is over `MAX_MESSAGE_BYTES`.
        """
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
    """The source's URL or other identifier."""
    title: str | None = None
    """The source's name, for a person to read."""
    text: str | None = None
    """The passage that is cited."""


@dataclass(frozen=True)
class Text:
    """A part of a reply: text that the model wrote for its reader."""

    text: str
    """What the model wrote."""
    citations: tuple[Citation, ...] = ()
    """The sources that the provider gave for this text."""
    native: dict[str, Any] | None = None
    """What only the provider understands and wants back, such as ids and signatures."""
    kind: Literal["text"] = "text"


@dataclass(frozen=True)
class Reasoning:
    """A part of a reply: what the model thought before it answered."""

    text: str
    """The reasoning or its summary. Empty if the provider hides it."""
    native: dict[str, Any] | None = None
    """What only the provider understands and wants back, such as a signature."""
    kind: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True)
class ToolCall:
    """A part of a reply: the model's request to run a tool."""

    name: str
    """The tool's name."""
    arguments: str = ""
    """The arguments as the model wrote them, which need not be valid JSON."""
    id: str = ""
    """The id by which a `ToolResult` refers to this call."""
    native: dict[str, Any] | None = None
    """What only the provider understands and wants back."""
    kind: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True)
class Prompt:
    """A user's message."""

    content: tuple[str | Attachment, ...]
    """Its texts and attachments, in order."""
    is_from_loop: bool = False
    """Whether the agent's loop added it, as to ask again after an invalid answer."""
    kind: Literal["prompt"] = "prompt"

    @property
    def text(self) -> str:
        """The message's texts, one to a line, without its attachments."""
        return "\n".join(item for item in self.content if isinstance(item, str))


@dataclass(frozen=True)
class Reply:
    """A model's message."""

    parts: tuple[Annotated[Text | Reasoning | ToolCall, Discriminator("kind")], ...]
    """Its text, reasoning and tool calls, in the order in which they were written."""
    finish: Literal["stop", "length", "filtered"] = "stop"
    """Why it ended: by itself, at the output limit, or at the provider's content filter."""
    usage: Usage | None = None
    """The tokens that the call used. None if the provider reported none."""
    native: dict[str, Any] | None = None
    """What only the provider understands and wants back."""
    kind: Literal["reply"] = "reply"

    @property
    def text(self) -> str:
        """The reply's text parts, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        """The reply's reasoning parts, as paragraphs."""
        return "\n\n".join(p.text for p in self.parts if isinstance(p, Reasoning) and p.text)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls in the reply, in order."""
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def citations(self) -> list[Citation]:
        """The citations of all the reply's text parts."""
        return [c for part in self.parts if isinstance(part, Text) for c in part.citations]


@dataclass(frozen=True)
class ToolResult:
    """The answer to one `ToolCall`."""

    call_id: str
    """The `id` of the call that it answers."""
    name: str
    """The tool's name."""
    content: Any = None
    """What the tool returned, or its error, as plain JSON data."""
    is_error: bool = False
    """Whether `content` reports a failure."""
    kind: Literal["tool_result"] = "tool_result"


Message = Prompt | Reply | ToolResult

MESSAGE_KINDS = ("prompt", "reply", "tool_result")


def is_message_list(data: Any) -> bool:
    """Whether JSON data is clearly a list of messages, ours or in a provider's form."""
    if not (data and isinstance(data, list)):
        return False
    return any(map(_is_own_message, data)) or all(map(_is_providers_message, data))


def _is_own_message(data: Any) -> bool:
    match data:
        case (
            {"kind": "prompt", "content": _, "is_from_loop": _}
            | {"kind": "reply", "parts": _, "finish": _}
            | {"kind": "tool_result", "call_id": _, "is_error": _}
        ):
            return True
    return False


def _is_providers_message(data: Any) -> bool:
    match data:
        case (
            {
                "role": "user" | "assistant" | "system" | "developer",
                "content": str() | list() | None,
            }
            | {"role": "tool" | "function", "content": _}
            | {"role": "assistant", "tool_calls": _}
            | {"type": "function_call" | "function_call_output", "call_id": _}
            | {"type": "reasoning", "summary": _}
        ):
            return True
    return False


@dataclass(frozen=True)
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    """The name by which the model calls it."""
    description: str
    """What the model is told that the tool does."""
    parameters: dict[str, Any]
    """The JSON Schema of the object that holds its arguments."""


@dataclass(frozen=True)
class Request:
    """One call to a model."""

    messages: tuple[Message, ...]
    """The conversation so far, oldest first."""
    instructions: str = ""
    """The system prompt."""
    tools: tuple[ToolSpec, ...] = ()
    """The tools that the model is told of."""
    output: dict[str, Any] | None = None
    """The JSON Schema of a structured answer, which comes as text or as a call to `OUTPUT_TOOL`."""
    allow_tools: bool = True
    """False forbids `tools`, which stay listed because the history refers to them."""
    max_tokens: int = 4096
    """The most tokens that the reply may have."""
    timeout: float = 300
    """How many seconds to wait for the provider."""
    cache: bool = False
    """Whether to use the provider's prompt cache, since this prefix is likely to be sent again."""
    cache_messages: bool = True
    """Whether `cache` covers the messages too. If not, it covers the instructions and tools."""
    is_summary: bool = False
    """Whether it asks for a summary of the history, to compact that, and not for a next step."""
    required_tool: str | None = None
    """The name of the one among `tools` that the reply must call, where that can be forced."""

    @property
    def forced_tool(self) -> str | None:
        """`required_tool`, unless the request forbids tools or no longer lists that one."""
        is_listed = any(tool.name == self.required_tool for tool in self.tools)
        return self.required_tool if self.allow_tools and is_listed else None


# To and from the journal's JSON. A codec builds its validators when it is first used.
MESSAGES = Codec[Message](Message)
REPLIES = Codec[Reply](Reply)
REQUESTS = Codec[Request](Request)
TOOL_RESULTS = Codec[ToolResult](ToolResult)
ATTACHMENTS = Codec[Attachment](Attachment)
