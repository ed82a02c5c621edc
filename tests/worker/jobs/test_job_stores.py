"""Workers that share serving.jobStore.uri, which is a folder or a real S3 server."""

import asyncio
import io
import json
import sys
import uuid
from dataclasses import replace

import pytest
from PIL import Image
from typer.testing import CliRunner

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.__main__ import app
from diffusion_worker.jobs import runner, store
from diffusion_worker.jobs.storage import unavailable
from diffusion_worker.media.values import SoundFormat
from diffusion_worker.requests.capabilities import FileInput
from tests import s3_server
from tests.sound_files import audio_file, sine
from tests.specs import resource
from tests.worker.job_replicas import CAPABILITIES, refusal, replicas, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bucket")]


@pytest.fixture(params=["pvc", "s3"])
def uri(request, monkeypatch):
    if request.param == "pvc":
        return "pvc://claim/jobs"
    s3_server.sign_in(monkeypatch, request.getfixturevalue("s3").url)
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
async def start(tmp_path, uri, monkeypatch):
    monkeypatch.setattr(runner, "_TICK_SECONDS", 0.05)
    async with replicas(tmp_path) as started:

        def sharing(count=1, lease=3, ttl=600, **options):
            return started(count, jobStore={"uri": uri, "leaseSeconds": lease, "ttlSeconds": ttl}, **options)

        yield sharing


on_a_pvc = pytest.mark.parametrize("uri", ["pvc"], indirect=True)


def blobs(worker):
    storage = worker.jobs.store._storage
    return [folder for folder in ("leases", "requests", "ended", "videos") for _ in storage.listing(folder)]


async def test_any_worker_answers_for_a_job_and_its_video_outlives_its_worker(start):
    holder, other = await start(2)
    job, waiting = await holder.create(), await holder.create()
    holder.rank.step(0.5)
    await other.reaches(job, status="in_progress", progress=50)
    await other.videos.delete(waiting.id)
    await until(lambda: holder.metric("unfinished_jobs") == 1)
    holder.rank.finish()
    await other.reaches(job, status="completed")
    video = await holder.content(job)
    await holder.kill()
    assert ([each.id async for each in other.videos.list()], len(holder.rank.runs)) == ([job.id], 1)
    assert await other.content(job) == video
    part = await other.http.get(f"/v1/videos/{job.id}/content", headers={"Range": "bytes=5-9"})
    assert part.content == video[5:10]


async def test_a_killed_workers_jobs_are_run_again_once_with_their_seeds_and_files(start):
    killed, *others = await start(3)
    Image.new("RGB", (32, 32), "blue").save(file := io.BytesIO(), "png")
    running = await killed.videos.create(prompt="a", seconds="4", input_reference=("a.png", file.getvalue()))
    waiting = await killed.create(seed=5)
    await others[0].reaches(running, status="in_progress")
    for other in others:
        other.rank.automatic = True
    await killed.kill()
    for job in (running, waiting):
        await others[0].reaches(job, status="completed", seed=job.seed)
    runs = {run.seed: run for other in others for run in other.rank.runs}
    assert runs[running.seed] == killed.rank.runs[0]
    assert sum(other.metric("jobs_total", status="completed") or 0 for other in others) == 2
    await until(lambda: blobs(others[0]) == ["ended"] * 2 + ["videos"] * 2)


@on_a_pvc
async def test_a_job_that_is_run_again_has_its_audio(start):
    audio = FileInput("audio", "audio", required=True, sound=SoundFormat(16_000, is_mono=True))
    killed, other = await start(2, capabilities=replace(CAPABILITIES, inputs={"generate": {"audio": audio}}))
    speech = sine(1, 8000, (300, 500))
    files = {"audio": ("speech.wav", audio_file(speech, 8000))}
    reply = await killed.http.post("/v1/videos", data={"prompt": "a"}, files=files)
    job = await other.reaches(await other.videos.retrieve(reply.json()["id"]), status="in_progress")
    other.rank.automatic = True
    await killed.kill()
    await other.reaches(job, status="completed")
    (run,) = other.rank.runs
    assert run.soundtrack.samples.tolist() == speech.tolist()
    assert run.arguments["audio"].samples.shape == (1, 16_000)


@on_a_pvc
async def test_a_job_that_loses_two_workers_fails_but_one_that_only_waited_goes_on(start):
    first = await start()
    deadly, waiting = await first.create(), await first.create()
    first.supervisor.fail(Failure(Reason.RANK_DIED, "It died."))
    await until(lambda: not first.jobs._runner.held)
    second = await start()
    await until(lambda: second.metric("unfinished_jobs") == 2)
    await second.reaches(deadly, status="in_progress")
    await second.kill()
    third = await start()
    third.rank.automatic = True
    assert (await third.reaches(deadly, status="failed")).error.code == "JobLost"
    await third.reaches(waiting, status="completed")
    assert [run.seed for run in third.rank.runs] == [waiting.seed]


@on_a_pvc
async def test_a_job_that_trips_a_device_side_assert_fails_and_one_that_waited_goes_on(start):
    first = await start()
    deadly, waiting = await first.create(), await first.create()
    first.rank.fail("CUDA error: device-side assert triggered")
    await until(lambda: not first.jobs._runner.held)
    second = await start()
    assert (await second.reaches(deadly, status="failed")).error.code == "DeviceLost"
    await until(lambda: second.rank.running)
    second.rank.finish()
    await second.reaches(waiting, status="completed")
    assert [run.seed for run in second.rank.runs] == [waiting.seed]


@on_a_pvc
async def test_a_lost_job_goes_back_to_queued_while_no_worker_is_ready(start):
    killed, starting = await start(2)
    starting.supervisor.is_starting = True
    job = await killed.create()
    await starting.reaches(job, status="in_progress")
    await killed.kill()
    await starting.reaches(job, status="queued")


@on_a_pvc
async def test_a_worker_that_renews_keeps_its_job_and_one_that_was_cut_off_gives_it_up(start, monkeypatch):
    holder, other = await start(2)
    job = await holder.create()
    await until(lambda: holder.jobs._runner.held[job.id].job.renewals > 15)  # Longer than a lease.
    assert other.rank.runs == []

    def cut_off(*_):
        raise unavailable("It is cut off.")

    with monkeypatch.context() as outage:
        outage.setattr(holder.jobs.store._storage, "read", cut_off)
        assert (await refusal(holder.videos.retrieve(job.id))).code == "JobStoreUnavailable"
        await until(lambda: other.rank.running)
    await until(lambda: holder.rank.cancelled)
    other.rank.finish()
    await holder.reaches(job, status="completed")


async def test_an_ending_worker_finishes_its_running_job_and_hands_on_the_rest(start):
    ending, other = await start(2, lease=12)
    running, waiting = await ending.create(), await ending.create()
    ending.supervisor.draining, other.rank.automatic = True, True
    drained = asyncio.create_task(ending.jobs.drain())
    await other.reaches(waiting, status="completed")
    assert not drained.done()
    ending.rank.finish()
    await until(drained.done)
    assert (await other.videos.retrieve(running.id)).status == "completed"
    assert [[run.seed for run in each.rank.runs] for each in (ending, other)] == [
        [running.seed],
        [waiting.seed],
    ]


@on_a_pvc
async def test_a_job_that_the_changed_resource_would_refuse_fails_with_that_cause(start):
    old = await start()
    job = await old.create(num_frames=33)
    old.supervisor.fail(Failure(Reason.RANK_DIED, "It died."))
    new = await start(limits={"maxFrames": 17})
    assert "num_frames is 33" in (await new.reaches(job, status="failed")).error.message


async def test_another_worker_deletes_what_has_expired(start):
    holder, other = await start(2, ttl=1)
    holder.rank.automatic = True
    await holder.create()
    await until(lambda: "videos" in blobs(other))
    await holder.kill()
    await until(lambda: blobs(other) == [])


async def test_leftovers_are_swept_and_files_of_others_are_not(start, monkeypatch):
    worker = await start()
    job = await worker.made()
    storage = worker.jobs.store._storage
    for key in (f"videos/{job.id[:-32]}{'0' * 32}.0", "videos/holiday.mp4", "tmp/half"):
        storage.write(key, b"x")
    monkeypatch.setattr(store, "_LEFTOVER_SECONDS", -5)
    await worker.jobs.store.sweep()
    assert {blob.name for blob in storage.listing("videos")} == {f"{job.id}.0", "holiday.mp4"}
    assert storage.listing("tmp") == []


@on_a_pvc
async def test_two_resources_with_one_uri_do_not_see_each_others_jobs(start):
    await (await start(name="other")).create()
    assert (await (await start()).videos.list()).data == []


async def test_resources_of_one_name_in_two_namespaces_do_not_share_jobs(start, monkeypatch):
    monkeypatch.setenv("DIFFUSION_NAMESPACE", "staging")
    job = await (await start()).create()
    monkeypatch.setenv("DIFFUSION_NAMESPACE", "prod")
    other = await start()
    assert ((await other.videos.list()).data, blobs(other)) == ([], [])
    assert (await refusal(other.videos.retrieve(job.id))).status_code == 404


@pytest.mark.parametrize("uri", ["s3"], indirect=True)
async def test_a_worker_that_may_not_write_to_the_bucket_stops_and_says_so(start, s3, monkeypatch):
    s3_server.sign_in(monkeypatch, s3.url, "reader")
    worker = await start()
    error = await until(lambda: worker.supervisor.report.error)
    assert (error.reason, "write" in error.message) == ("JobStoreUnavailable", True)


def test_the_preflight_refuses_a_store_that_cannot_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusion_worker.__main__._start_log", lambda *_: None)
    monkeypatch.setattr("os._exit", sys.exit)
    (tmp_path / "claim").write_text("This is no folder.")
    spec = {"model": {"uri": "file:///absent"}, "serving": {"jobStore": {"uri": "pvc://claim/jobs"}}}
    (manifest := tmp_path / "a.json").write_text(json.dumps(resource("a", spec)))
    result = CliRunner().invoke(app, ["preflight", "-f", str(manifest), f"--claims-dir={tmp_path}"])
    assert (result.exit_code, "JobStoreUnavailable: The folder" in result.output) == (1, True)
