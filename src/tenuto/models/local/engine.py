"""A loaded model, with mistralrs's blocking stream turned into an async one."""

import asyncio
import atexit
import re
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, cast

import mistralrs

from tenuto.models.backend import CallFailed
from tenuto.models.local.chat import Turn, without_system_turn
from tenuto.models.local.options import Options
from tenuto.usage import Usage

# No real text has longer tokens on average, and tokenizing megabytes would stall every other call.
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Piece:
    """Part of a reply. Only the last has `finish` and `usage`."""

    text: str
    reasoning: str
    finish: Literal["stop", "length"] | None
    usage: Usage


class Engine:
    def __init__(self, name: str, runner: mistralrs.Runner, control_tokens: list[str]) -> None:
        self._name = name
        self._runner = runner
        # One reply at a time: a CPU is no faster at several, and a call that is cancelled while it
        # waits here costs nothing.
        self._busy = threading.Lock()
        self._exiting = False
        self._control_token = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        self._context = runner.max_sequence_length() or 2**20
        self._takes_system_turn = self._probe_template()
        atexit.register(self._stop)

    async def generate(
        self, chat: list[Turn], grammar: str | None, max_tokens: int, options: Options
    ) -> AsyncGenerator[Piece]:
        """Closing the generator stops the model. Raises `CallFailed`."""
        if sum(len(turn.text) for turn in chat) > self._context * _MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long()
        settings = options.model_dump(exclude_none=True)
        settings["max_tokens"] = min(max_tokens, self._context)
        if grammar is not None:
            # A grammar binds from the first token, which leaves no room to think.
            settings.update(grammar=grammar, grammar_type="lark", enable_thinking=False)
        if not self._takes_system_turn:
            chat = without_system_turn(chat)

        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Piece | CallFailed | None] = asyncio.Queue()
        closed = threading.Event()

        def post(item: Piece | CallFailed | None) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        def wanted() -> bool:
            return not (closed.is_set() or loop.is_closed() or self._exiting)

        def pump() -> None:
            try:
                with self._busy:
                    # The stream waits without the GIL, and dropping it ends the generation.
                    for chunk in self._submit(chat, settings) if wanted() else ():
                        if not wanted():
                            break
                        post(_piece(chunk))
                post(None)
            except BaseException as error:  # A Rust panic is not an Exception.
                post(self._failure(error))

        # A daemon, or exit would wait for the whole reply before `_stop` could end it.
        threading.Thread(target=pump, name="tenuto-local", daemon=True).start()
        try:
            while (item := await inbox.get()) is not None:
                if isinstance(item, CallFailed):
                    raise item
                yield item
        finally:
            closed.set()

    def _stop(self) -> None:
        """A thread that returns from Rust while Python shuts down aborts the process."""
        self._exiting = True
        with suppress(KeyboardInterrupt), self._busy:
            pass

    def _submit(
        self, chat: list[Turn], settings: dict[str, Any]
    ) -> Iterator[mistralrs.ChatCompletionChunkResponse]:
        messages = [{"role": turn.role, "content": self._defuse(turn.text)} for turn in chat]
        request = mistralrs.ChatCompletionRequest(messages, "default", stream=True, **settings)
        stream = self._runner.send_chat_completion_request(request)
        return cast("Iterator[mistralrs.ChatCompletionChunkResponse]", stream)

    def _defuse(self, text: str) -> str:
        """Split tokens such as <|im_end|> with a zero-width space, so text cannot forge a turn."""
        return self._control_token.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def _probe_template(self) -> bool:
        """Whether the chat template takes a system turn. Raises if the model cannot chat at all."""
        chat = [Turn("system", "Hi"), Turn("user", "Hi")]
        with suppress(ValueError):
            list(self._submit(chat, {"max_tokens": 1}))
            return True
        list(self._submit(without_system_turn(chat), {"max_tokens": 1}))
        return False

    def _failure(self, error: BaseException) -> CallFailed:
        cause = str(error).strip().partition("\n")[0]
        if "sequence length is greater" in cause:
            return self._too_long()
        if cause.startswith("Invalid grammar"):
            return CallFailed(
                f"{self._name} cannot follow a tool's or the output's schema, so simplify that "
                f"type. {cause}",
                "rejected",
                retryable=False,
            )
        return CallFailed(f"{self._name} failed: {cause}", "unknown", retryable=False)

    def _too_long(self) -> CallFailed:
        return CallFailed(
            f"The prompt is longer than the {self._context:,} tokens that {self._name} can read. "
            "Shorten it, or choose a model with a longer context.",
            "rejected",
            retryable=False,
        )


def _piece(chunk: mistralrs.ChatCompletionChunkResponse) -> Piece:
    choice, used = chunk.choices[0], chunk.usage
    finish: Literal["stop", "length"] | None
    match choice.finish_reason:
        case None | "stop" | "length" as finish:
            pass
        case other:
            raise RuntimeError(f"the reply ended with {other!r}")
    usage = Usage(used.prompt_tokens, used.completion_tokens, calls=1) if used else Usage(calls=1)
    return Piece(choice.delta.content or "", choice.delta.reasoning_content or "", finish, usage)
