"""`model.cacheMaxSize`: old downloads go, and nothing else does."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from diffusion_api.reasons import Failure
from diffusion_api.spec import Model
from diffusion_worker.sources import cache_ledger, fetcher
from diffusion_worker.sources.base import Folders
from tests.mock_hub import REPO, Hub, contents
from tests.worker.sources.volumes import SIZE, Volume, another_pod, version


@pytest.fixture
def volume(monkeypatch, tmp_path):
    with Hub({}) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        yield Volume(tmp_path, hub)


def test_without_a_limit_nothing_is_removed(volume):
    assert {volume.start(1), volume.start(2)} == volume.commits()


def test_the_least_recently_used_commit_goes_and_shared_blobs_stay(volume):
    first, _ = volume.start(1), volume.start(2)
    volume.start(commit=first)
    third = volume.start(3, cacheMaxSize="250k")
    assert (volume.commits(), volume.large_blobs()) == ({first, third}, 2)
    assert contents(volume.snapshot(first)) == version(1)


def test_a_blob_goes_with_the_last_commit_that_shares_it(volume):
    volume.start(1), volume.start(2)
    cache_ledger.prune(volume.remount(), 0)
    assert not list(volume.path.glob("*/blobs/*")) + list(volume.path.glob("*/refs/*"))


def test_a_commit_stays_until_the_pod_that_uses_it_is_killed(volume):
    first = volume.start(1)
    with another_pod(volume.path, volume.snapshot(first)):
        second = volume.start(2, cacheMaxSize=1)
        assert volume.commits() == {first, second}
    volume.start(commit=second, cacheMaxSize=1)
    assert volume.commits() == {second}


def test_a_commit_stays_until_the_last_model_that_uses_it_has_gone(volume):
    commit, leases = volume.hub.publish(version(1)), [cache_ledger.Lease(), cache_ledger.Lease()]
    for lease in leases:
        with lease.collecting():
            fetcher.fetch(Model(uri=f"hf://{REPO}"), Folders(volume.path, volume.path), lambda _: None)
    for lease in leases:
        cache_ledger.prune(volume.path, 0)
        assert contents(volume.snapshot(commit)) == version(1)
        lease.end()
    cache_ledger.prune(volume.path, 0)
    assert not volume.snapshot(commit).exists()


def test_a_commit_that_the_user_downloaded_stays_although_a_worker_used_it(volume):
    first = volume.hub.publish(version(1))
    huggingface_hub.snapshot_download(REPO, cache_dir=volume.path)
    volume.start(commit=first)
    volume.start(2)
    cache_ledger.prune(volume.remount(), 0)
    assert (volume.commits(), contents(volume.snapshot(first))) == ({first}, version(1))


def test_our_blob_stays_if_the_users_snapshot_links_to_it(volume):
    volume.start(1)
    second = volume.hub.publish(version(1))
    huggingface_hub.snapshot_download(REPO, cache_dir=volume.path)
    cache_ledger.prune(volume.remount(), 0)
    assert (volume.commits(), contents(volume.snapshot(second))) == ({second}, version(1))


def test_a_snapshot_that_the_user_added_to_stays_whole(volume):
    first = volume.start(1)
    (volume.snapshot(first) / "mine.txt").write_bytes(b"mine")
    cache_ledger.prune(volume.remount(), 0)
    assert contents(volume.snapshot(first)) == version(1) | {"mine.txt": b"mine"}


def test_a_full_disk_is_pruned_before_the_download(volume, monkeypatch):
    volume.start(1)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=(1.5 - volume.large_blobs()) * SIZE)
    )
    with pytest.raises(Failure, match=r"^DiskFull"):
        volume.start(2)
    assert volume.start(commit=volume.hub.main, cacheMaxSize="1Gi")
    assert volume.commits() == {volume.hub.main}


def test_a_marked_folder_is_pruned_once_it_is_unused_and_its_neighbours_never(volume):
    for name in ("ours", "theirs"):
        (volume.path / "buckets" / name).mkdir(parents=True)
        (volume.path / "buckets" / name / "file").write_bytes(b"data")
    cache_ledger.mark(volume.path, volume.path / "buckets/ours", [volume.path / "buckets/ours/file"])
    cache_ledger.prune(volume.path, 0)
    assert contents(volume.path / "buckets").keys() == {"ours/file", "theirs/file"}
    cache_ledger.prune(volume.remount(), 0)
    assert contents(volume.path / "buckets").keys() == {"theirs/file"}


def test_a_record_cannot_lead_the_pruner_out_of_the_cache(volume, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_bytes(b"data")
    cache_ledger.mark(volume.path, volume.path / "../outside", [volume.path / "../outside/file"])
    cache_ledger.prune(volume.remount(), 0)
    assert contents(tmp_path / "outside") == {"file": b"data"}
