"""hf:// models, against a Hub on a local socket."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from diffusion_api.reasons import Failure
from diffusion_api.spec import Model, WorkerSpec
from diffusion_worker.planner import preflight
from diffusion_worker.sources import fetcher, hub_client
from diffusion_worker.sources.base import Folders, Selection
from diffusion_worker.sources.registry import source_for
from tests.mock_hub import REPO, Hub, contents, write_released_cache
from tests.support import BIN, TOY, eventually
from tests.worker.harness import BOTH, spec_for
from tests.worker.process import launched

pytestmark = pytest.mark.slow
DIT = "transformer/diffusion_pytorch_model.safetensors"
HALF = DIT.replace(".safe", ".fp16.safe")
NEEDED = contents(TOY)
CLUTTER = dict.fromkeys(
    (
        "flux.safetensors",
        "README.md",
        HALF,
        DIT.replace("safetensors", "bin"),
        "vae/model.onnx",
        "vae/code.py",
        "old/config.json",
        "vae/../../escape.json",
    ),
    b"clutter",
)
TOKEN = "hf_sesame"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub(NEEDED | CLUTTER) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        yield hub


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", 0)
    monkeypatch.setattr(hub_client, "HURRIED_SECONDS", 1)


def fetch(cache, progress=lambda _: None, uri=f"hf://{REPO}", **fields):
    return fetcher.fetch(Model(uri=uri, **fields), Folders(cache, cache), progress)


def test_only_what_the_pipeline_and_variant_need_is_fetched_at_one_commit(hub, tmp_path):
    percents, first = [], hub.main
    found = fetch(
        tmp_path, lambda percent: (percents.append(percent), hub.publish({}))
    )  # main moves meanwhile.
    assert (contents(found.root), found.revision, max(percents)) == (NEEDED, first, 100)
    hub.downloads.clear()
    fetch(tmp_path, uri=f"hf://{REPO}@{first}", variant="fp16")
    assert [name for name, *_ in hub.downloads] == [HALF]


@pytest.mark.parametrize(
    "spoilt", [False, True], ids=["a new cache", "a cache that holds the masked listing"]
)
def test_a_gated_model_downloads_once_access_is_given(spoilt, hub, tmp_path, monkeypatch):
    hub.token, notes = TOKEN, tmp_path / ".diffusion-operator/hub/models--acme--toy"
    with pytest.raises(Failure, match=r"^ModelAccessDenied: .*is gated"):
        fetch(tmp_path)
    assert not list(notes.glob("*.json"))
    if spoilt:
        notes.mkdir(parents=True, exist_ok=True)
        masked = {
            name: [len(data), "_" * 64 if "safetensors" in name else hashlib.sha1(data).hexdigest()]
            for name, data in NEEDED.items()
        }
        (notes / f"{hub.main}.json").write_text(json.dumps(masked))
        (notes / f"{'_' * 64}.unchecked").touch()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert contents(fetch(tmp_path).root) == NEEDED
    assert (
        json.loads((notes / f"{hub.main}.json").read_text())[DIT][1]
        == hashlib.sha256(NEEDED[DIT]).hexdigest()
    )


def test_a_warm_cache_starts_with_the_hub_down_but_follows_it_when_up(hub, impatient, tmp_path):
    first = fetch(tmp_path)
    for hub.status in (503, 429, 403):
        assert fetch(tmp_path) == first
    hub.requests.clear()
    assert fetch(tmp_path, uri=f"hf://{REPO}@{first.revision}") == first
    assert hub.requests == []
    (first.root / DIT).write_bytes(b"cut")
    hub.status = 429
    with pytest.raises(Failure, match=rf"^RateLimited: .* The cache lacks {DIT}"):
        fetch(tmp_path)
    hub.status = None
    assert contents(fetch(tmp_path).root) == NEEDED
    second = hub.publish(NEEDED)
    assert fetch(tmp_path).revision == second


@pytest.mark.parametrize(
    "outage",
    [(429, 1, "GET revision"), (503, 3, "GET revision"), (429, 1, "GET tree"), (503, 1, "GET resolve")],
)
def test_a_first_start_outlasts_a_short_outage(outage, hub, tmp_path):
    hub.outage = outage
    assert contents(fetch(tmp_path).root) == NEEDED
    assert hub.outage_end


@pytest.mark.parametrize("stall", ["revision", "tree"])
def test_a_complete_cache_serves_when_the_hub_stalls(stall, hub, impatient, tmp_path):
    first = fetch(tmp_path)
    hub.stall = stall
    hub.publish(NEEDED)
    assert fetch(tmp_path) == first


def test_with_no_cache_a_stalled_listing_ends_the_start(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_client, "TIMEOUT_SECONDS", 1)
    hub.stall = "tree"
    with pytest.raises(Failure, match=r"^DownloadFailed: .*no answer"):
        fetch(tmp_path)


def hf_download(hub, variable, cache, *arguments):
    hub.publish(NEEDED | {"README.md": b"words"})
    env = {"HF_ENDPOINT": hub.url, "HOME": str(cache.parent / "home"), variable: str(cache)}
    env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([BIN / "hf", "download", REPO, *arguments], env=env, check=True, capture_output=True)
    hub.downloads.clear()


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HF_HOME"])
def test_what_hf_download_left_serves_read_only_and_offline(variable, hub, tmp_path, monkeypatch):
    hf_download(hub, variable, cache := tmp_path / "cache")
    before = contents(cache)
    deny_writes(monkeypatch, errno.EROFS)
    online = fetch(cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch(cache) == online
    assert contents(online.root).items() > NEEDED.items()
    assert (hub.downloads, contents(cache)) == ([], before)


def test_a_partial_hf_download_is_refused_offline_and_completed_online(hub, impatient, tmp_path):
    hf_download(hub, "HF_HOME", cache := tmp_path / "cache", "--exclude", DIT)
    hub.status = 503
    with pytest.raises(Failure, match=f"The cache lacks {DIT}"):
        fetch(cache)
    hub.status = None
    assert fetch(cache).root.is_relative_to(cache / "hub")
    assert [name for name, *_ in hub.downloads] == [DIT]


def test_a_snapshot_with_no_listing_serves_without_the_hub(hub, impatient, tmp_path):
    for name in NEEDED:
        huggingface_hub.hf_hub_download(REPO, name, cache_dir=tmp_path)
    hub.status = 503
    assert contents(fetch(tmp_path).root) == NEEDED


def test_the_library_reads_what_a_worker_downloaded(hub, tmp_path):
    root = fetch(tmp_path).root
    assert huggingface_hub.try_to_load_from_cache(REPO, DIT, tmp_path) == str(root / DIT)


@pytest.mark.parametrize("status", [None, 503])
def test_a_cache_of_the_first_release_serves_with_no_download(status, hub, tmp_path):
    root = write_released_cache(tmp_path, hub.main, NEEDED)
    write_released_cache(tmp_path, hub.main, {"flux.safetensors": b"clutter"}, "lora-")
    hub.status = status
    found = fetch(tmp_path, loras=[{"name": "a", "uri": f"hf://{REPO}"}])
    assert (found.root, found.loras[0].path, hub.downloads) == (root, root / "flux.safetensors", [])


def test_an_unfinished_download_of_the_first_release_keeps_its_finished_files(hub, tmp_path):
    finished = {name: data for name, data in NEEDED.items() if name != DIT}
    root = write_released_cache(tmp_path, hub.main, finished | {f"{DIT}.part": b"half"})
    next(root.parent.glob("*.json")).unlink()
    assert contents(fetch(tmp_path).root) == NEEDED
    assert ([name for name, *_ in hub.downloads], contents(root)) == ([DIT], finished)


def test_a_file_that_a_killed_worker_never_verified_is_not_trusted(hub, tmp_path):
    blob = (fetch(tmp_path).root / DIT).resolve()
    blob.write_bytes(bytes(len(NEEDED[DIT])))
    next(tmp_path.rglob(f".diffusion-operator/**/{blob.name}.lock")).with_suffix(".unchecked").touch()
    assert contents(fetch(tmp_path).root) == NEEDED


def test_a_download_that_is_running_keeps_its_partial_file(hub, tmp_path):
    hub.hold = (DIT, 1000)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(fetch, tmp_path)
        eventually(hub.held.is_set)
        fetch(tmp_path, uri=f"file://{TOY}", loras=[{"name": "a", "uri": f"hf://{REPO}"}])
        hub.resume.set()
        assert contents(running.result().root).items() > NEEDED.items()


def test_a_lora_may_have_a_long_name_with_folders_and_spaces(hub, tmp_path):
    name = f"4 steps/{'a' * 120}/{'My Style (v2) ' * 7}.safetensors"
    hub.publish({name: b"lora"})
    fields = {"uri": f"file://{TOY}", "loras": [{"name": "a", "uri": f"hf://{REPO}", "weightName": name}]}
    for hub.status in (None, 503):
        assert fetch(tmp_path, **fields).loras[0].path.read_bytes() == b"lora"


def test_loras_of_one_repository_share_its_listing_and_one_percentage(hub, tmp_path):
    hub.publish(NEEDED | {f"{n}.safetensors": bytes([n]) for n in range(20)})
    loras = [{"name": f"l{n}", "uri": f"hf://{REPO}", "weightName": f"{n}.safetensors"} for n in range(20)]
    found = fetch(tmp_path, (percents := []).append, loras=loras)
    assert [lora.path.read_bytes() for lora in found.loras] == [bytes([n]) for n in range(20)]
    assert sum("/api/models" in path for path in hub.requests) == 2
    assert (percents, percents[0] < 10, percents[-1]) == (sorted(set(percents)), True, 100)


def test_cached_loras_do_not_each_wait_for_a_stalled_hub(hub, impatient, tmp_path):
    hub.repos = {f"acme/lora{n}" for n in range(24)}
    loras = [{"name": repo[5:], "uri": f"hf://{repo}"} for repo in hub.repos]
    first = fetch(tmp_path, uri=f"file://{TOY}", loras=loras)
    hub.stall, hub.requests = "revision", []
    assert fetch(tmp_path, uri=f"file://{TOY}", loras=loras) == first
    assert len(hub.requests) <= 8


def test_pods_that_share_a_cache_download_each_file_once(hub, tmp_path):
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(fetch, [tmp_path] * 4))
    assert all(contents(one.root) == NEEDED for one in found)
    assert sorted(name for name, *_ in hub.downloads) == sorted(NEEDED)


def test_a_large_file_passes_through_little_memory(hub, tmp_path):
    hub.publish(NEEDED | {DIT: bytes(128 * 2**20)})
    tracemalloc.start()
    fetch(tmp_path)
    ours = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ours < 64 * 2**20


@pytest.mark.parametrize(
    ("fault", "uri", "outcome"),
    [
        ({}, "hf://acme/absent", "ModelNotFound: The Hub shows no acme/absent"),
        ({}, f"hf://{REPO}@v9", "ModelNotFound: acme/toy has no revision v9"),
        ({"token": "other"}, f"hf://{REPO}", "ModelAccessDenied: acme/toy is gated"),
        ({"status": 429}, f"hf://{REPO}", "RateLimited: "),
        ({"status": 500}, f"hf://{REPO}", "DownloadFailed: "),
        ({"status": 403}, f"hf://{REPO}", "DownloadFailed: .* from a proxy"),
        ({"damage": DIT}, f"hf://{REPO}", "DownloadFailed: .*arrived damaged"),
    ],
)
def test_each_fault_has_its_reason_and_never_the_token(
    fault, uri, outcome, hub, impatient, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    vars(hub).update(fault)
    with pytest.raises(Failure, match=f"^{outcome}") as raised:
        fetch(tmp_path, uri=uri)
    assert TOKEN not in str(raised.value)
    assert not list(tmp_path.rglob(DIT))


def test_a_disk_that_is_or_becomes_full_is_named(hub, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(Failure, match=r"^DiskFull: .* more bytes, and 1000 are free"),
    ):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        fetch(tmp_path)
    assert [name for name, *_ in hub.downloads] == ["model_index.json"]
    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"^DiskFull"):
        patch.setattr(os, "fsync", full)
        fetch(tmp_path)
    assert contents(fetch(tmp_path).root) == NEEDED


def deny_writes(monkeypatch, code):
    """Refuse to make folders, as a volume would. Permissions alone do not stop tests that run as root."""

    def refuse(path, **_):
        raise OSError(code, os.strerror(code), str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_a_cache_that_cannot_be_written_names_the_uid_and_the_permissions(code, hub, tmp_path, monkeypatch):
    deny_writes(monkeypatch, code)
    words = rf"^CacheNotWritable: UID {os.geteuid()} .* {tmp_path}: {os.strerror(code)}. .* drwx"
    with pytest.raises(Failure, match=words):
        fetch(tmp_path)
    assert hub.downloads == []


def test_a_complete_cache_serves_when_it_is_read_only(hub, tmp_path, monkeypatch):
    first = fetch(tmp_path)
    deny_writes(monkeypatch, errno.EROFS)
    assert fetch(tmp_path) == first


def test_a_lora_is_fetched_alone(hub, tmp_path):
    ((name, path, *_),) = fetch(
        tmp_path, uri=f"file://{TOY}", loras=[{"name": "a", "uri": f"hf://{REPO}"}]
    ).loras
    assert (name, path.name, len(hub.downloads)) == ("a", "flux.safetensors", 1)


def test_the_preflight_plans_from_headers_and_checks_the_memory_limit(hub, tmp_path):
    folders = Folders(tmp_path, tmp_path)
    spec = WorkerSpec.model_validate({"model": {"uri": f"hf://{REPO}"}, "offload": BOTH})
    report = preflight.check(spec, folders, fetch=False)
    assert report.revision == preflight.resolve_commit(spec, folders).revision == hub.main
    assert report.components == preflight.check(spec_for(TOY, offload=BOTH), folders, fetch=False).components
    assert max(size for name, _, size in hub.downloads if name == DIT) < len(NEEDED[DIT]) / 5
    assert not list(tmp_path.rglob(DIT))
    with pytest.raises(Failure, match=r"^HostOutOfMemory: resources.limits.memory is 100Mi"):
        preflight.check(spec, folders, fetch=True, memory_limit=100 * 2**20)
    assert list(tmp_path.rglob(DIT))


def test_a_worker_behind_a_proxy_shows_progress_and_keeps_finished_files_after_a_kill(hub, tmp_path):
    # The library reports after each 10 MiB, so the held file is a larger one that the pipeline ignores.
    large = "scheduler/notes.txt"
    hub.publish(NEEDED | {large: bytes(16 * 2**20)})
    hub.token, hub.hold = TOKEN, (large, 12 * 2**20)
    spec = {"model": {"uri": f"hf://{REPO}"}, "accelerator": {"type": "emulated"}, "offload": BOTH}
    # Nothing listens at the endpoint: only the proxy, which is the mock, can answer.
    env = {
        "HF_ENDPOINT": "http://127.0.0.1:9",
        "http_proxy": hub.url,
        "no_proxy": "",
        "HF_TOKEN": f"{TOKEN}\n",
    }
    with launched(tmp_path / "first", spec, f"--cache-dir={tmp_path}", env=env) as worker:
        worker.connect()
        eventually(lambda: 60 < worker.http.get("/status").json().get("percent", 0) < 100)
        assert worker.http.get("/status").json()["stage"] == "Fetching"
        eventually(lambda: len(list(tmp_path.rglob("*.unchecked"))) == 1)
    assert list(tmp_path.rglob("*.incomplete"))
    hub.hold, hub.downloads = None, []
    with launched(tmp_path / "second", spec, f"--cache-dir={tmp_path}", env=env) as worker:
        status = worker.ready().http.get("/status")
    assert status.json()["revision"] == hub.main
    assert [name for name, *_ in hub.downloads] == [large]
    assert not list(tmp_path.rglob("*.incomplete"))
    assert TOKEN not in worker.log + status.text


@pytest.mark.download
def test_the_fetcher_against_a_real_repository(tmp_path):
    wanted = ["config.json", "spiece.model", "model.safetensors"]
    selected = Selection("test", lambda *_: wanted)
    root = (
        source_for("hf://google-t5/t5-small")
        .fetch(selected, Folders(tmp_path, tmp_path), lambda _: None)
        .path
    )
    assert sorted(path.name for path in root.iterdir()) == sorted(wanted)
    assert root.name == huggingface_hub.model_info("google-t5/t5-small").sha
    assert (root / "model.safetensors").stat().st_size > 200_000_000
