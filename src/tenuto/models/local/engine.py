"""Loads a model once per process, and turns mistralrs's blocking stream into an async one."""

import asyncio
import atexit
import json
import os
import re
import threading
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import mistralrs

from tenuto.errors import ConfigError
from tenuto.models.backend import CallFailed, Overflow
from tenuto.models.local.chat import Turn, without_system_turn
from tenuto.models.local.files import CHOOSE_ANOTHER, REQUIRED, fetch
from tenuto.usage import Usage

# No real text has longer tokens on average, and tokenizing megabytes would stall every other call.
_MOST_CHARACTERS_PER_TOKEN = 64
# Every CPU is fast at 32-bit floats. Above this size, halving the memory matters more.
_WIDEN_BELOW_BYTES = 1_000_000_000


@dataclass(frozen=True)
class Chunk:
    """Part of a reply. Only the last has `finish` and `usage`."""

    text: str
    reasoning: str
    finish: Literal["stop", "length"] | None
    usage: Usage


class Engine:
    """A loaded model, which writes one reply at a time."""

    def __init__(self, name: str, runner: mistralrs.Runner, control_tokens: list[str]) -> None:
        self._name = name
        self._runner = runner
        # One reply at a time: a CPU is no faster at several, and a call that is cancelled while it
        # waits here costs nothing.
        self._busy = threading.Lock()
        self._exiting = False
        self._control_token = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        self.window: int = runner.max_sequence_length() or 2**20
        """The most tokens of prompt and reply together."""
        self._takes_system_turn = self._probe_template()
        atexit.register(self._stop)

    async def generate(
        self, chat: list[Turn], grammar: str | None, max_tokens: int, options: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk]:
        """Yield a reply as it is written. Closing the generator stops it. Raises `CallFailed`."""
        if sum(len(turn.text) for turn in chat) > self.window * _MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long()
        settings = {**options, "max_tokens": min(max_tokens, self.window)}
        if grammar is not None:
            # A grammar binds from the first token, which leaves no room to think.
            settings.update(grammar=grammar, grammar_type="lark", enable_thinking=False)
        if not self._takes_system_turn:
            chat = without_system_turn(chat)

        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Chunk | CallFailed | None] = asyncio.Queue()
        closed = threading.Event()

        def post(item: Chunk | CallFailed | None) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(queue.put_nowait, item)

        def wanted() -> bool:
            return not (closed.is_set() or loop.is_closed() or self._exiting)

        def produce() -> None:
            try:
                with self._busy:
                    # The stream waits without the GIL, and dropping it ends the generation.
                    for chunk in self._submit(chat, settings) if wanted() else ():
                        if not wanted():
                            break
                        post(_read_chunk(chunk))
                post(None)
            except BaseException as error:  # A Rust panic is not an Exception.
                post(self._failure(error))

        # A daemon, or exit would wait for the whole reply before `_stop` could end it.
        threading.Thread(target=produce, name="tenuto-local", daemon=True).start()
        try:
            while (item := await queue.get()) is not None:
                if isinstance(item, CallFailed):
                    raise item
                yield item
        finally:
            closed.set()

    def _stop(self) -> None:
        """At exit, end any reply. A thread that returns from Rust later would abort the process."""
        self._exiting = True
        with suppress(KeyboardInterrupt), self._busy:
            pass

    def _submit(
        self, chat: list[Turn], settings: dict[str, Any]
    ) -> Iterator[mistralrs.ChatCompletionChunkResponse]:
        messages = [{"role": turn.role, "content": self._escape(turn.text)} for turn in chat]
        request = mistralrs.ChatCompletionRequest(messages, "default", stream=True, **settings)
        stream = self._runner.send_chat_completion_request(request)
        return cast("Iterator[mistralrs.ChatCompletionChunkResponse]", stream)

    def _escape(self, text: str) -> str:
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
            f"The prompt is longer than the {self.window:,} tokens that {self._name} can read. "
            "Shorten it, or choose a model with a longer context.",
            "rejected",
            retryable=False,
            overflow=Overflow(self.window, None),
        )


def _read_chunk(chunk: mistralrs.ChatCompletionChunkResponse) -> Chunk:
    choice, used = chunk.choices[0], chunk.usage
    finish: Literal["stop", "length"] | None
    match choice.finish_reason:
        case None | "stop" | "length" as finish:
            pass
        case other:
            raise RuntimeError(f"the reply ended with {other!r}")
    usage = Usage(used.prompt_tokens, used.completion_tokens, calls=1) if used else Usage(calls=1)
    return Chunk(choice.delta.content or "", choice.delta.reasoning_content or "", finish, usage)


_engines: dict[Path, Engine] = {}
_loading = threading.Lock()


def load(spec: str) -> Engine:
    """The engine for a hub repo or a folder. The first call blocks while it downloads and loads."""
    name = f"local:{spec}"
    folder = _folder_for(spec)
    with _loading:
        if folder not in _engines:
            _engines[folder] = _start(name, folder)
        return _engines[folder]


def _folder_for(spec: str) -> Path:
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if spec and path.is_dir():
        return path.resolve()
    if not spec or spec.startswith((".", "~")) or path.is_absolute():
        raise ConfigError(
            f"local:{spec} is not a folder. Name a folder that holds a model, or a hub repo "
            "such as local:HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    return fetch(spec)


def _start(name: str, folder: Path) -> Engine:
    needed = (*REQUIRED, "*.safetensors")
    if missing := [pattern for pattern in needed if not any(folder.glob(pattern))]:
        raise ConfigError(
            f"{name} holds no model that can run here: it lacks {', '.join(missing)}. "
            + CHOOSE_ANOTHER
        )
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    dtype = mistralrs.ModelDType.F32 if size < _WIDEN_BELOW_BYTES else mistralrs.ModelDType.Auto
    try:
        tokens = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", ())
        control_tokens = [token["content"] for token in tokens if token["special"]]
        which = mistralrs.Which.Plain(model_id=str(folder), dtype=dtype)
        runner = mistralrs.Runner(which, token_source="none")  # type: ignore[arg-type]
        return Engine(name, runner, control_tokens)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise ConfigError(
            f"Could not load {name} ({' '.join(str(error).split())}). Choose an instruction-tuned "
            "text model with a chat template, of an architecture that mistral.rs supports."
        ) from error
