"""Downloads, from a loopback hub that serves files by name and cannot list a repo."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from uuid import uuid4

import pytest
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download, snapshot_download

from tenuto.errors import ConfigError
from tenuto.models.embeddings import local as embeddings
from tenuto.models.embeddings.embedder import Embedder
from tenuto.models.local.files import fetch
from tests.support.hub import CHAT_MODEL, EMBEDDER, serving_hub, skip_without

REPO = "acme/chat"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def files_named(*names, version=1):
    return {name: f"{name}, version {version}".encode() for name in names}


SMALL = files_named("config.json", "tokenizer.json", "tokenizer_config.json")
PLAIN = SMALL | files_named("model.safetensors")
FULL = PLAIN | files_named("generation_config.json", "chat_template.jinja")
SHARDED = {
    **SMALL,
    **files_named("chat_template.jinja", *SHARDS),
    INDEX: json.dumps({"weight_map": {"a": SHARDS[0], "b": SHARDS[1], "c": SHARDS[0]}}).encode(),
}
UNWANTED = files_named("README.md", "pytorch_model.bin", "consolidated.safetensors")


def contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path):
    with serving_hub(tmp_path / "cache") as running:
        running.error_codes = request.param == "hub"
        yield running


@pytest.mark.parametrize("files", [PLAIN, FULL, SHARDED], ids=["plain", "full", "sharded"])
def test_only_the_needed_files_are_fetched_and_only_once(hub, files, capfd):
    hub.publish(REPO, files | UNWANTED)
    with pytest.raises(OSError, match="404"):
        snapshot_download(REPO)

    folder = fetch(REPO)

    assert contents(folder) == files
    assert sorted(hub.sent) == sorted(files)
    assert capfd.readouterr() == ("", "")
    hub.asked.clear()
    assert (fetch(REPO), hub.asked) == (folder, [])


def test_a_terminal_shows_a_bar_for_each_shard(hub, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    hub.publish(REPO, SHARDED)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    fetch(REPO)
    assert f"Downloading {REPO} 2/2" in terminal.getvalue()
    assert "\n" not in terminal.getvalue()


@pytest.mark.parametrize("stopped_at", SHARDED)
def test_a_download_that_stopped_at_any_file_is_completed(hub, stopped_at):
    hub.publish(REPO, SHARDED)
    hub.refusals[stopped_at] = (403, "")
    with pytest.raises(ConfigError, match=r"Could not download local:acme/chat \(403"):
        fetch(REPO)
    hub.refusals.clear()

    assert contents(fetch(REPO)) == SHARDED
    assert sorted(hub.sent) == sorted(SHARDED)


def test_weights_that_another_program_cached_are_kept_and_completed(hub):
    hub.publish(REPO, FULL)
    for file in "config.json", "model.safetensors":
        hf_hub_download(REPO, file)
    assert contents(fetch(REPO)) == FULL
    assert sorted(hub.sent) == sorted(FULL)


def cache_from_listing(hub, repo, files) -> Path:
    """Fill the cache as Tenuto 0.1.0 did, from a hub that could list the repo."""
    commit = hub.publish(repo, files | UNWANTED)
    listing = [{"type": "file", "path": f, "size": 1, "oid": "0" * 40} for f in files | UNWANTED]
    api = f"/api/models/{repo}"
    hub.other_paths = {
        f"{api}/revision/main": json.dumps({"id": repo, "sha": commit}).encode(),
        f"{api}/tree/{commit}?recursive=true&expand=false": json.dumps(listing).encode(),
    }
    folder = Path(snapshot_download(repo, allow_patterns=list(files)))
    hub.other_paths, hub.asked, hub.sent = {}, [], []
    return folder


@pytest.mark.parametrize("files", [PLAIN, SHARDED], ids=["plain", "sharded"])
def test_a_cache_of_the_last_release_needs_no_hub(hub, files):
    folder = cache_from_listing(hub, REPO, files)
    assert (fetch(REPO), hub.asked) == (folder, [])


@pytest.mark.parametrize("missing", ["chat_template.jinja", INDEX, SHARDS[1]])
def test_a_half_filled_cache_of_the_last_release_is_completed(hub, missing):
    file = cache_from_listing(hub, REPO, SHARDED) / missing
    file.resolve().unlink()
    file.unlink()
    assert (contents(fetch(REPO)), hub.sent) == (SHARDED, [missing])


def test_all_files_are_of_one_commit_though_the_branch_moves(hub):
    hub.publish(REPO, FULL)
    hub.after_sending = lambda file: hub.publish(REPO, files_named(*FULL, version=2))
    assert contents(fetch(REPO)) == FULL
    hub.after_sending = lambda file: None
    assert contents(fetch(REPO)) in (FULL, files_named(*FULL, version=2))


def test_a_mirror_that_knows_only_the_main_branch(hub):
    del hub.revisions[REPO, hub.publish(REPO, SHARDED)]
    assert contents(fetch(REPO)) == SHARDED


@pytest.mark.parametrize(
    ("files", "missing"),
    [(PLAIN, "tokenizer.json"), (PLAIN, "model.safetensors"), (SHARDED, SHARDS[0])],
)
def test_a_repo_that_lacks_a_file_is_refused_before_any_weights_are_sent(hub, files, missing):
    hub.publish(REPO, {name: data for name, data in files.items() if name != missing})
    with pytest.raises(ConfigError, match=f"it lacks {missing}. Choose a chat model"):
        fetch(REPO)
    assert [file for file in hub.sent if file.endswith(".safetensors")] == []


def test_a_repo_of_another_format(hub):
    hub.publish(REPO, files_named("model.gguf"))
    with pytest.raises(ConfigError, match="lacks config" if hub.error_codes else "Check the name"):
        fetch(REPO)


@pytest.mark.parametrize("index", [b"<html>", b'{"weight_map": {}}', b'{"weight_map": {"a": 1}}'])
def test_a_broken_index(hub, index):
    hub.publish(REPO, SHARDED | {INDEX: index})
    with pytest.raises(ConfigError, match="does not list a model's weights"):
        fetch(REPO)


@pytest.mark.parametrize("repo", ["nobody/nothing", "not a/repo/name"])
def test_an_unknown_repo(hub, repo):
    with pytest.raises(ConfigError, match="Check the name"):
        fetch(repo)


def test_a_gated_repo(hub):
    hub.refusals["config.json"] = (401, "GatedRepo")
    with pytest.raises(ConfigError, match=r"is gated.*/acme/chat and set HF_TOKEN"):
        fetch(REPO)


def test_an_unreachable_hub(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ConfigError, match=r"Check the connection.*local:\./folder"):
        fetch(REPO)


def test_tests_skip_only_where_neither_hub_nor_cache_has_the_model(hub):
    with pytest.raises(pytest.skip.Exception, match=f"{EMBEDDER} is not in the cache.*404"):
        skip_without(EMBEDDER)
    hub.publish(CHAT_MODEL, PLAIN)
    try:
        skip_without(CHAT_MODEL)
    except pytest.skip.Exception as skipped:
        pytest.fail(str(skipped))


@pytest.fixture(scope="module")
def minilm() -> dict[str, bytes]:
    """The real embedder's files, for the loopback hub to serve."""
    skip_without(EMBEDDER)
    Embedder(f"local:{EMBEDDER}").prepare()
    folder = Path(snapshot_download(EMBEDDER, allow_patterns="*.none", local_files_only=True))
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx")
    return {name: (folder / name).read_bytes() for name in names}


def register(source: ModelSource, **files) -> str:
    """A new name, because a process loads each embedder once."""
    name = f"acme/embedder-{uuid4().hex}"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, source, dim=384, **files)
    return f"local:{name}"


async def vector_length(name: str) -> int:
    embedder = Embedder(name)
    embedder.prepare()
    return len((await embedder.embed(["Hello"], "query")).vectors[0])


async def test_an_embedder_is_fetched_by_name_with_its_additional_files(minilm, hub, tmp_path):
    files = minilm | files_named("onnx/model.onnx_data")
    hub.publish("acme/export", files | UNWANTED)
    first, second = (
        register(ModelSource(hf="acme/export"), additional_files=["onnx/model.onnx_data"])
        for _ in range(2)
    )
    hub.refusals["onnx/model.onnx_data"] = (403, "")
    with pytest.raises(ConfigError, match=r"Could not download.*Embedder\(.*folder="):
        await vector_length(first)
    hub.refusals.clear()

    assert await vector_length(first) == 384
    assert sorted(hub.sent) == sorted(files)
    hub.asked.clear()
    assert (await vector_length(second), hub.asked) == (384, [])
    shutil.rmtree(tmp_path / "cache")  # pytest would keep its 90 MB.


async def test_an_embedder_whose_only_source_is_a_url(minilm, tmp_path):
    with serving_hub(tmp_path / "cache") as hub:
        name = register(ModelSource(url=f"{hub.url}/model.tar.gz"))
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=0) as tar:
            for file, data in minilm.items():
                entry = tarfile.TarInfo(f"{name.rpartition('/')[2]}/{file}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
        hub.other_paths["/model.tar.gz"] = archive.getvalue()

        assert (await vector_length(name), hub.asked) == (384, ["/model.tar.gz"])
    shutil.rmtree(tmp_path / "cache")


def test_a_static_embedder_needs_only_its_tokenizer_and_table(hub):
    hub.publish("minishlab/potion-base-8M", files_named("tokenizer.json", "model.safetensors"))
    with pytest.raises(ConfigError, match=r"Could not load .*Check the files in .*snapshots"):
        embeddings.load("minishlab/potion-base-8M", None)
    assert hub.sent == ["tokenizer.json", "model.safetensors"]


def test_an_embedder_in_a_folder_never_asks_the_hub(hub, tmp_path):
    with pytest.raises(ConfigError, match=f"Check the files in {tmp_path}"):
        Embedder(f"local:{EMBEDDER}", folder=str(tmp_path)).prepare()
    assert hub.asked == []
