"""A model hub on the loopback, and the skip for tests that need a model from the real one."""

import hashlib
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = {CHAT_MODEL: "model.safetensors", EMBEDDER: "onnx/model.onnx"}


def skip_without(repo: str) -> None:
    """Skip the test if neither the cache nor the hub has this model.

    None of Tenuto's code has a say, so a fault in its downloads fails the test.
    """
    if reason := _why_unavailable(repo, constants.ENDPOINT, constants.HF_HUB_CACHE):
        pytest.skip(f"{repo} is not in the cache, and the hub does not serve it: {reason}")


@cache
def _why_unavailable(repo: str, endpoint: str, cache_dir: str) -> str | None:
    if isinstance(try_to_load_from_cache(repo, _WEIGHTS[repo], cache_dir), str):
        return None
    try:
        get_hf_file_metadata(hf_hub_url(repo, _WEIGHTS[repo], endpoint=endpoint))
    except (OSError, httpx2.TransportError) as error:
        return " ".join(str(error).split())
    return None


class Hub(ThreadingHTTPServer):
    """Serves files by name, and answers 404 to all else, a repo's listing included."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.error_codes = True
        """Whether a 404 says what is missing, as the real hub's does and a mirror's may not."""
        self.refusals: dict[str, tuple[int, str]] = {}
        """By file, the status and the error code to answer with."""
        self.after_sending = lambda file: None
        self.asked: list[str] = []
        self.sent: list[str] = []
        self.revisions: dict[tuple[str, str], tuple[str, dict[str, bytes]]] = {}
        self.other_paths: dict[str, bytes] = {}

    def publish(self, repo: str, files: dict[str, bytes]) -> str:
        """Move the repo's main branch to a new commit of these files, and return that commit."""
        commit = f"{len(self.revisions) + 1:040x}"
        self.revisions[repo, "main"] = self.revisions[repo, commit] = (commit, files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        hub.asked.append(self.path)
        if self.path in hub.other_paths:
            return self._answer(200, {}, hub.other_paths[self.path])
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        if file in hub.refusals:
            status, code = hub.refusals[file]
            return self._answer(status, {"X-Error-Code": code})
        if (repo, revision) not in hub.revisions:
            return self._not_found({"X-Error-Code": "RepoNotFound"})
        commit, files = hub.revisions[repo, revision]
        if file not in files:
            return self._not_found({"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.sent.append(file)
            hub.after_sending(file)
        etag = hashlib.sha256(files[file]).hexdigest()
        return self._answer(200, {"ETag": f'"{etag}"', "X-Repo-Commit": commit}, files[file])

    do_HEAD = do_GET

    def _not_found(self, headers: dict[str, str]) -> None:
        self._answer(404, headers if self.server.error_codes else {})

    def _answer(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args) -> None:
        pass


@contextmanager
def serving_hub(cache_dir=None):
    """Point this process's hub client at a new `Hub`, and at `cache_dir` if one is given."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        if cache_dir:
            patch.setattr(constants, "HF_HUB_CACHE", str(cache_dir))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
