"""Parses a `useChat` request. Only its last message is used, as a client may forge the rest."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field, StrictBool, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from tenuto.messages import MAX_MESSAGE_BYTES, Attachment
from tenuto.values import explain

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)(?:;[\w-]+=[\w-]+)*;base64,")


class Approval(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class Part(BaseModel):
    type: str
    text: str = ""
    url: str = ""
    state: str | None = None
    tool_call_id: str | None = Field(default=None, alias="toolCallId")
    approval: Approval | None = None


class ClientMessage(BaseModel):
    id: str | None = None
    role: Literal["user", "assistant", "system"]
    parts: list[Part]

    @property
    def answers(self) -> list[Approval]:
        return [p.approval for p in self.parts if p.approval and p.state == "approval-responded"]

    def as_input(self) -> str | list[str | Attachment]:
        content = [
            part.text if part.type == "text" else _attachment(part.url)
            for part in self.parts
            if part.type == "file" or (part.type == "text" and part.text.strip())
        ]
        if not content:
            raise HTTPException(400, "The message is empty.")
        texts = [item for item in content if isinstance(item, str)]
        return "\n".join(texts) if texts == content else content


class _Body(BaseModel):
    messages: list[object] = Field(default_factory=list)
    message: object = None
    """What a client sends if it is set up to leave the history out."""
    trigger: str = "submit-message"


@dataclass(frozen=True)
class ChatRequest:
    message: ClientMessage
    position: int
    """How many messages the client sent, which tells a repeated message from a new one."""
    regenerates: bool


async def read_request(request: Request) -> ChatRequest:
    # Another site's form cannot send this type, so a visitor's cookies cannot be borrowed.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "Send application/json.")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_MESSAGE_BYTES:
            raise HTTPException(413, f"A request is limited to {MAX_MESSAGE_BYTES:,} bytes.")
    try:
        body = _Body.model_validate_json(data)
        message = ClientMessage.model_validate(body.messages[-1] if body.messages else body.message)
    except ValidationError as error:
        raise HTTPException(400, f"That is not a chat request: {explain(error, 3)}.") from None
    return ChatRequest(message, len(body.messages), body.trigger == "regenerate-message")


def _attachment(url: str) -> Attachment:
    """The file in a `data:` URL. A link is refused, or visitors could make us fetch any address."""
    if prefix := _DATA_URL.match(url):
        with suppress(ValueError):
            return Attachment(base64.b64decode(url[prefix.end() :], validate=True), prefix[1])
    raise HTTPException(400, "A file must be sent as a base64 data: URL.")
