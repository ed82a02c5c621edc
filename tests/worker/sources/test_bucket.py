"""Models, components and LoRAs from a real S3 server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import obstore
import pytest
from typer.testing import CliRunner

from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model
from diffusion_cli.__main__ import app
from diffusion_worker.pipelines import list_components
from diffusion_worker.sources import bucket, bucket_client, cache_ledger, fetcher, needed_components
from diffusion_worker.sources.base import Folders
from tests import s3_server
from tests.mock_hub import contents
from tests.specs import LAYER, resource
from tests.support import TOY
from tests.worker.sources.volumes import Volume, another_pod

pytestmark = [pytest.mark.slow, pytest.mark.download, pytest.mark.xdist_group("bucket")]
FILES = contents(TOY)
DIT, ENCODER = "transformer/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"


@pytest.fixture(scope="module")
def server(s3):
    s3.toy = s3.upload("toy", FILES | {"notes.py": b"pass", "vae/other.ckpt": b"unused"})
    s3.upload("toy-2", {"model_index.json": b"a neighbour whose name begins alike"})
    return s3


@pytest.fixture(autouse=True)
def sign_in(server, monkeypatch):
    def use(endpoint=server.url, user="admin", **more):
        s3_server.sign_in(monkeypatch, endpoint, user, **more)

    monkeypatch.setattr(bucket_client, "_FIRST_BACKOFF", timedelta(milliseconds=10))
    monkeypatch.setattr(bucket, "_outages", {})
    use()
    return use


@pytest.fixture
def fetch(tmp_path):
    def fetch(uri, progress=lambda _: None, **fields):
        model = Model.model_validate({"uri": uri} | fields)
        return fetcher.fetch(model, Folders(tmp_path / "claims", tmp_path / "cache"), progress)

    return fetch


@pytest.fixture
def reads(monkeypatch):
    """The key and the length of each range that is read."""
    seen, read = [], bucket_client.BucketClient.read

    def recording(client, entry, start, end):
        seen.append((entry.key, end - start))
        return read(client, entry, start, end)

    monkeypatch.setattr(bucket_client.BucketClient, "read", recording)
    return seen


def weights_in(reads):
    return [key for key, _ in reads if key.endswith(".safetensors")]


def changed(name):
    return {name: FILES[name][:-4] + b"\0\0\x80?"}


def test_the_needed_files_arrive_whole_with_progress(server, fetch, monkeypatch):
    monkeypatch.setattr(bucket_client, "_PART_BYTES", 300_000)
    percents = []
    assert contents(fetch(server.toy, percents.append).root) == FILES
    assert percents == sorted(percents) and len(set(percents)) > 5 and percents[-1] == 100


def test_pods_that_share_a_cache_download_once(server, fetch, reads):
    with ThreadPoolExecutor(4) as pool:
        (root,) = {files.root for files in pool.map(fetch, [server.toy] * 4)}
    assert (contents(root), len(weights_in(reads))) == (FILES, 4)


def test_a_changed_object_gives_a_new_folder_and_leaves_the_old_one(server, fetch):
    old = fetch(server.upload("changing", FILES))
    new = fetch(server.upload("changing", changed(DIT)))
    assert (contents(old.root), contents(new.root)) == (FILES, FILES | changed(DIT))
    assert old.revision != new.revision


@pytest.mark.parametrize("name", [ENCODER, DIT], ids=["already read", "being read"])
def test_an_upload_during_the_download_mixes_no_versions(server, fetch, monkeypatch, tmp_path, name):
    monkeypatch.setattr(bucket_client, "_PART_BYTES", 100_000)
    monkeypatch.setattr(bucket_client, "_CONNECTIONS", 1)
    uploads = [changed(name)]

    def upload_once(percent):
        if percent > 30 and uploads:
            server.upload("racing", uploads.pop())

    assert contents(fetch(server.upload("racing", FILES), upload_once).root) == FILES | changed(name)
    assert len(list(tmp_path.glob("cache/bucket*/**/model_index.json"))) == 1


def test_a_killed_download_keeps_its_finished_files(server, fetch, reads, tmp_path):
    script = f"""
import os, pathlib
from diffusion_api.spec import Model
from unittest import mock
from diffusion_api.reasons import Reason
from diffusion_worker.pipelines import list_components
from diffusion_worker.sources import base, fetcher, needed_components
folders = base.Folders(pathlib.Path("claims"), pathlib.Path({str(tmp_path / "cache")!r}))
fetcher.fetch(Model(uri={server.toy!r}), folders, lambda percent: percent > 50 and os._exit(9))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert list(tmp_path.glob("cache/buckets/*")) == []
    assert contents(fetch(server.toy).root) == FILES
    assert f"toy/{ENCODER}" not in weights_in(reads) and list(tmp_path.rglob("part")) == []


def test_a_damaged_download_is_fetched_again(server, fetch):
    (fetch(server.toy).root / DIT).write_bytes(b"cut")
    assert contents(fetch(server.toy).root) == FILES


def test_a_complete_cache_serves_its_last_version_while_the_bucket_is_down(server, fetch, sign_in, tmp_path):
    (port,) = s3_server.free_ports(1)
    loras = [{"name": f"l{n}", "uri": f"{server.toy}/{name}"} for n, name in enumerate((DIT, ENCODER))]
    fetch(server.upload("outage", FILES))
    last = fetch(server.upload("outage", changed(DIT)), loras=loras)
    sign_in(HTTP_PROXY=f"http://127.0.0.1:{port}")  # Nothing listens there.
    assert fetch("s3://models/outage", loras=loras) == last
    assert bucket._outages


def test_a_bucket_of_the_same_name_on_another_server_is_not_served_from_the_cache(server, fetch, sign_in):
    fetch(server.toy)
    sign_in(endpoint := f"http://127.0.0.1:{s3_server.free_ports(1)[0]}")
    with pytest.raises(Failure, match=f"DownloadFailed: Reading the bucket models at {endpoint} failed"):
        fetch(server.toy)


@pytest.mark.parametrize(
    ("uri", "variables", "words"),
    [
        (
            "s3://models/toy",
            {"AWS_SECRET_ACCESS_KEY": "typo"},
            "AccessDenied.*SignatureDoes.*credentialsSecretRef",
        ),
        ("s3://models/toy", {"user": "nobody"}, "ModelAccessDenied.*InvalidAccessKeyId"),
        ("s3://models/toy", {"user": "reader"}, "ModelAccessDenied.*Allow the worker to list"),
        ("s3://absent/toy", {}, "ModelNotFound.*bucket absent at .* does not exist"),
        ("s3://models/to", {}, "ModelNotFound.*has nothing"),
        ("s3://models/toy/absent.safetensors", {}, "ModelNotFound.*has nothing"),
        ("s3://models/toy/vae", {}, "ModelNotFound.*no model_index.json"),
        (f"s3://models/toy/{DIT}", {}, "ModelNotFound.*configUri"),
        ("s3://models/toy//vae", {}, "ModelNotFound.*no file's path"),
        ("s3://models/toy", {"endpoint": "127.0.0.1:1"}, "must begin with http"),
    ],
)
def test_an_error_names_its_cause_even_with_a_complete_cache(server, fetch, sign_in, uri, variables, words):
    fetch(server.toy)
    sign_in(**variables)
    with pytest.raises(Failure, match=words):
        fetch(uri)


def test_a_lora_is_found_by_its_uri_or_its_weight_name(server, fetch):
    name = "4 steps/Mein Stil (v2) #1 100% ü+.safetensors"
    uri = server.upload("loras", {name: b"chosen", "other.safetensors": b"other"})
    loras = [{"name": "a", "uri": f"{uri}/{name}"}, {"name": "b", "uri": f"{uri}/", "weightName": name}]
    assert [lora.path.read_bytes() for lora in fetch(f"file://{TOY}", loras=loras).loras] == [b"chosen"] * 2


def test_one_file_needs_no_right_to_list(server, fetch, sign_in):
    sign_in(user="reader")
    files = fetch(f"file://{TOY}", components={"transformer": {"uri": f"{server.toy}/{DIT}"}})
    assert files.components["transformer"].path.read_bytes() == FILES[DIT]


def test_a_modular_pipeline_is_fetched_and_then_serves_while_its_bucket_is_down(
    server, fetch, saved, monkeypatch
):
    monkeypatch.setattr(needed_components, "_ask", list_components.answer)
    files = contents(saved("modular-flux"))
    uri = server.upload("modular", files | {"blocks.py": b"pass"})
    assert contents(root := fetch(uri).root) == files
    monkeypatch.setattr(
        bucket, "_choose", mock.Mock(side_effect=Failure(Reason.DOWNLOAD_FAILED, "It is down."))
    )
    assert fetch(uri).layout(Model(uri=uri)).folder("vae") == root / "vae"


def test_a_replaced_components_own_weights_are_not_downloaded(server, fetch, reads):
    other = server.upload("fine-tune", {name: data for name, data in FILES.items() if "transformer/" in name})
    files = fetch(server.toy, components={"transformer": {"uri": other}})
    assert contents(files.components["transformer"].path) == contents(TOY / "transformer")
    assert f"toy/{DIT}" not in weights_in(reads)


def test_a_key_that_is_no_plain_path_is_never_chosen(server, fetch, monkeypatch):
    """SeaweedFS tidies such keys, so they are added to its listing."""
    listed = obstore.list(server.store, "toy").collect()
    odd = [listed[0] | {"path": f"toy/{name}"} for name in ("vae/../../../../x.json", "/x.json", "vae")]
    monkeypatch.setattr(obstore, "list", lambda *_: type("Stream", (), {"collect": lambda: listed + odd}))
    files = fetch(server.toy)
    assert contents(files.root) == FILES and not list(files.root.parents[4].rglob("x.json"))


@pytest.fixture
def volume(tmp_path):
    return Volume(tmp_path, hub=None)


def start(volume, uri, **fields):
    """Returns the name of the download that a new worker serves."""
    folders = Folders(volume.path, volume.remount())
    return fetcher.fetch(Model(uri=uri, **fields), folders, lambda _: None).root.parent.name


def downloads(volume):
    return {path.name for path in volume.path.glob("buckets/*")}


def test_the_least_recently_used_download_is_pruned(server, volume):
    first, _ = start(volume, server.toy), start(volume, server.upload("pruned", FILES))
    start(volume, server.toy)
    limit = int(2.5 * sum(map(len, FILES.values())))
    third = start(volume, server.upload("pruned", changed(DIT)), cacheMaxSize=limit)
    assert downloads(volume) == {first, third}


def test_a_download_stays_until_the_pod_that_uses_it_is_killed(server, volume):
    first = start(volume, server.upload("in-use", FILES))
    with another_pod(volume.path, volume.path / "buckets" / first):
        second = start(volume, server.toy, cacheMaxSize=1)
        assert downloads(volume) == {first, second}
    start(volume, server.toy, cacheMaxSize=1)
    assert downloads(volume) == {second}


def test_a_download_that_serves_during_an_outage_is_not_pruned(server, volume, sign_in):
    first = start(volume, server.toy)
    sign_in(HTTP_PROXY=f"http://127.0.0.1:{s3_server.free_ports(1)[0]}")  # Nothing listens there.
    assert {start(volume, server.toy, cacheMaxSize=1)} == downloads(volume) == {first}


def test_a_download_that_the_user_added_to_is_not_pruned(server, volume):
    files = f"buckets/{start(volume, server.toy)}/files"
    (volume.path / files / "mine.txt").write_bytes(b"mine")
    cache_ledger.prune(volume.remount(), 0)
    assert contents(volume.path / files) == FILES | {"mine.txt": b"mine"}


def plan(**model):
    manifest = json.dumps(resource("a", {"model": model, "offload": LAYER}))
    return json.loads(CliRunner().invoke(app, ["plan", "-f", "-", "-o", "json"], input=manifest).stdout)


def test_plan_reads_only_headers_and_agrees_with_the_folder(server, reads):
    assert plan(uri=server.toy)["components"] == plan(uri=f"file://{TOY}")["components"]
    assert sum(size for key, size in reads if key.endswith(DIT)) < len(FILES[DIT]) / 4


def test_plan_asks_for_disk_space_for_a_downloaded_component(server):
    requests = plan(uri=f"file://{TOY}", components={"transformer": {"uri": server.toy}})["resources"][
        "requests"
    ]
    assert 0 <= quantity(requests["ephemeral-storage"]) - 2**30 - len(FILES[DIT]) < 2**20 + 2**12
