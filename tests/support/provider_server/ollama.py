"""Ollama's own routes, and its way with a prompt that is too long."""

from dataclasses import dataclass, field

from .billing import input_tokens, message_tokens
from .script import Seen


@dataclass
class Ollama:
    num_ctx: int = 4096
    """The window that a model is loaded with."""
    trained: int = 131_072
    in_modelfile: bool = False
    """Whether `num_ctx` is the model's own setting, and not the server's."""
    is_old: bool = False
    """Whether its list of loaded models leaves out their windows."""
    is_remote: bool = False
    """Whether its models run in Ollama's cloud."""
    is_busy: bool = False
    """Whether its own routes answer 503."""
    loaded: dict[str, int] = field(default_factory=dict)
    """The window of each model in memory."""
    asked: list[str] = field(default_factory=list)
    """The routes of its own that were called."""
    dropped: int = 0
    """How many messages it has dropped."""

    def answer(self, route: str, body: dict) -> dict:
        self.asked.append(route)
        if route == "show":
            settings = "stop  <end>" + (f"\nnum_ctx   {self.num_ctx}" if self.in_modelfile else "")
            shown = {"parameters": settings, "model_info": {"llama.context_length": self.trained}}
            return shown | ({"remote_host": "https://cloud.invalid"} if self.is_remote else {})
        if route == "generate":
            self._load(body["model"])
            return {"model": body["model"], "response": "", "done": True, "done_reason": "load"}
        return {
            "models": [
                {"name": name, "model": name} | ({} if self.is_old else {"context_length": tokens})
                for name, tokens in self.loaded.items()
            ]
        }

    def trim(self, seen: Seen) -> None:
        """Drop the oldest messages until the rest fit, or one is left."""
        self._load(seen.model)
        excess = input_tokens(seen) - min(self.num_ctx, self.trained)
        while excess > 0 and len(seen.messages) > 1:
            excess -= message_tokens(seen.messages.pop(0), seen.bytes_per_token)
            self.dropped += 1

    def _load(self, name: str) -> None:
        self.loaded[name if ":" in name else f"{name}:latest"] = self.num_ctx
