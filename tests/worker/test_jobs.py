"""The Videos API through the official client: one worker, siblings, and a disk that fills."""

import asyncio
import base64
import io
import os
import shutil
import subprocess
from contextlib import suppress

import openai
import pytest
from PIL import Image

from diffusion_api.api_keys import ApiKeys
from diffusion_api.reasons import Failure, Reason
from diffusion_worker.protocol import RequestError
from diffusion_worker.server.jobs import content, siblings, store
from diffusion_worker.server.jobs.ids import new_id, parse_id
from tests.worker.job_replicas import frames_of, listen, replicas, until

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")


@pytest.fixture
async def start(tmp_path):
    async with replicas(tmp_path) as start:
        yield start


@pytest.fixture
async def worker(start):
    return await start()


async def refusal(call):
    with pytest.raises(openai.APIStatusError) as raised:
        await call
    return raised.value


def files_in(folder):
    return sorted(path.parent.name for path in folder.glob("*/*") if path.parent.name != "worker")


def aged(job_id, seconds):
    time = f"{int((parse_id(job_id).created_at - seconds) * 1e6):014x}"
    return job_id[:-54] + time + job_id[-40:]


async def test_a_job_waits_runs_and_completes(worker):
    first, second = await worker.create(seed=3, size="48x32"), await worker.create()
    assert (first.status, first.size, first.seconds, first.seed) == ("queued", "48x32", "0.5625", 3)
    worker.rank.step(0.437)
    await worker.reaches(first, status="in_progress", progress=43)
    assert (await worker.videos.retrieve(second.id)).status == "queued"
    assert worker.metric("unfinished_jobs") == 2
    assert (await refusal(worker.content(first))).code == "video_not_ready"

    worker.rank.finish(warnings=["prompt was cut short."])
    done = await worker.reaches(first, status="completed", progress=100)
    assert (done.expires_at - done.completed_at, done.warnings) == (86_400, ["prompt was cut short."])
    assert frames_of(await worker.content(first)).shape == (9, 32, 48, 3)
    assert (worker.metric("unfinished_jobs"), worker.metric("jobs_total", status="completed")) == (1, 1)


@pytest.mark.parametrize(
    ("fields", "frames"),
    [
        ({"seconds": "4"}, 65),
        ({"seconds": 1, "fps": 10}, 9),
        ({"seconds": "0.5"}, 9),
        ({"seconds": "8"}, 125),  # The nearest would be 129, which is above the limit.
        ({"seconds": "4", "num_frames": 5}, 5),
    ],
)
async def test_seconds_gives_the_nearest_length_that_the_model_can_make(start, fields, frames):
    worker = await start(limits={"maxFrames": 128})
    job = await worker.made(**fields)
    assert len(frames_of(await worker.content(job))) == frames
    assert float(job.seconds) == frames / fields.get("fps", 16)
    assert bool(job.warnings) == ("num_frames" in fields)


async def test_seconds_cuts_a_control_video_at_its_own_frame_rate(worker):
    video = await worker.content(await worker.made(num_frames=21, fps=8))
    reply = await worker.http.post("/v1/videos", data={"prompt": "a", "seconds": 1}, files={"video": video})
    assert (reply.json()["seconds"], len(worker.rank.runs[-1].arguments["video"])) == ("1.125", 9)


@pytest.mark.parametrize("seconds", ["60", "0.01", "0", "long"])
async def test_a_length_that_cannot_be_made_is_refused_at_once(worker, seconds):
    error = await refusal(worker.create(seconds=seconds))
    assert (error.status_code, error.param, worker.rank.runs) == (400, "seconds", [])


async def test_input_reference_is_a_file_or_a_data_url(worker):
    Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    worker.rank.automatic = True
    await worker.videos.create(prompt="a", input_reference=("a.png", file.getvalue()))
    await worker.made(input_reference={"image_url": url})
    assert [run.arguments["image"].getpixel((0, 0)) for run in worker.rank.runs] == [(255, 0, 0)] * 2


async def test_a_full_queue_refuses_a_job_and_keeps_nothing_of_it(start):
    worker = await start(queueSize=1)
    results = await asyncio.gather(*(worker.create() for _ in range(6)), return_exceptions=True)
    assert sorted(getattr(result, "status_code", 200) for result in results) == [200] * 2 + [429] * 4
    assert len((await worker.videos.list()).data) == worker.metric("unfinished_jobs") == 2


async def test_delete_cancels_a_running_job_and_a_waiting_one(worker):
    running, waiting, kept = [await worker.create(seed=seed) for seed in range(3)]
    for job in (waiting, running):
        assert (await worker.videos.delete(job.id)).deleted
        assert (await refusal(worker.videos.retrieve(job.id))).status_code == 404
    await worker.reaches(kept, status="in_progress")
    assert (worker.rank.cancelled, [run.seed for run in worker.rank.runs]) == (1, [0, 2])
    assert [job.id async for job in worker.videos.list()] == [kept.id]


async def test_delete_removes_a_finished_jobs_files(worker):
    job = await worker.made()
    await worker.videos.delete(job.id)
    assert (await refusal(worker.videos.delete(job.id))).status_code == 404
    assert files_in(worker.folder) == []


async def test_a_failed_job_gives_its_cause(worker):
    job = await worker.create()
    worker.rank.finish(RequestError(500, "No memory is left.", code="DeviceOutOfMemory"))
    error = (await worker.reaches(job, status="failed")).error
    assert (error.code, error.message) == ("DeviceOutOfMemory", "No memory is left.")
    assert "No memory is left." in (await refusal(worker.content(job))).message


async def test_only_the_time_that_a_job_runs_counts_against_its_deadline(start):
    worker = await start(requestTimeoutSeconds=1)
    stuck, waiting = await worker.create(), await worker.create()
    worker.rank.automatic = True
    assert (await worker.reaches(stuck, status="failed")).error.code == "Timeout"
    await worker.reaches(waiting, status="completed")


async def test_ranges_of_a_video_through_a_sibling(start, monkeypatch):
    monkeypatch.setattr(content, "_CHUNK_BYTES", 1000)
    holder, other = await start(2)
    job = await holder.made()
    whole = await holder.content(job)
    size, path = len(whole), f"/v1/videos/{job.id}/content"
    assert whole == next(holder.folder.glob("videos/*")).read_bytes()
    for asked, first, last in [
        ("0-0", 0, 0),
        ("7-2500", 7, 2500),
        ("9-", 9, size - 1),
        ("-5", size - 5, size - 1),
        (f"1-{size * 2}", 1, size - 1),
    ]:
        reply = await other.http.get(path, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.headers["content-range"]) == (206, f"bytes {first}-{last}/{size}")
        assert reply.content == whole[first : last + 1]
    for asked in (f"{size}-", "-0"):
        reply = await other.http.get(path, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.headers["content-range"]) == (416, f"bytes */{size}")
    stale = {"Range": "bytes=0-1", "If-Range": '"other"'}
    for headers in ({"Range": "bytes=5-1"}, {"Range": "bytes=0-1,4-5"}, {"Range": b"\xe9"}, stale):
        reply = await other.http.get(path, headers=headers)
        assert (reply.status_code, reply.content) == (200, whole)


async def test_the_previews_are_images_of_its_frames(worker):
    job = await worker.made(size="48x32")
    files = [
        await worker.videos.download_content(job.id, variant=kind) for kind in ("thumbnail", "spritesheet")
    ]
    images = [Image.open(io.BytesIO(file.content)) for file in files]
    assert [(image.format, image.size) for image in images] == [("WEBP", (48, 32)), ("JPEG", (192, 96))]


@pytest.mark.parametrize("query", ["limit=101", "limit=a", "order=up", "after=nothing"])
async def test_a_wrong_query_is_named(worker, query):
    reply = await worker.http.get(f"/v1/videos?{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, query.partition("=")[0])


async def test_the_list_pages_through_the_jobs_of_all_siblings(start):
    workers = await start(3)
    ids = [(await workers[number].create()).id for number in (0, 1, 1, 2, 0, 1, 1)]
    assert [job.id async for job in workers[0].videos.list(limit=2)] == ids[::-1]
    assert [job.id async for job in workers[1].videos.list(limit=3, order="asc")] == ids
    await workers[2].videos.delete(ids[4])
    page = await workers[2].videos.list(after=ids[4], order="asc")
    assert ([job.id for job in page.data], page.has_more) == (ids[5:], False)


async def test_a_sibling_checks_the_clients_key_too(start):
    def keys(text):
        return ApiKeys.from_environment({"DIFFUSION_API_KEY": text}, True)

    holder = await start(keys=keys("key"))
    other = await start(siblings=[holder.port], keys=keys("key\nsecond"))
    job = await holder.made()
    assert await other.content(job) == await holder.content(job)
    for headers in ({}, {siblings.FORWARDED: "true"}, {"Authorization": "Bearer second"}):
        assert (await other.http.get(f"/v1/videos/{job.id}", headers=headers)).status_code == 401


async def test_only_a_sibling_of_the_same_resource_is_sent_a_request(start):
    stranger, unlisted = await start(name="other"), await start()
    worker = await start(siblings=[stranger.port])
    await stranger.create()
    for holder in (stranger, unlisted):
        job_id = aged(new_id("toy", holder.jobs.identity.worker).text, 100)
        assert (await worker.videos.retrieve(job_id)).error.code == "JobLost"
    assert (await worker.videos.list()).data == []
    for route in ("/v1/videos/{video_id}", "other"):
        assert not any(
            each.metric("requests_total", route=route, code="404") for each in (stranger, unlisted)
        )


async def test_an_id_that_no_worker_gave_out_is_not_found(start):
    holder, other = await start(2)
    real = (await holder.create()).id
    wrong = [
        real[:-32] + "0" * 32,
        real.replace("toy", "other"),
        real + "0",
        "127.0.0.1:1",
        "..%2F..%2Fstatus",
    ]
    for job_id in (*wrong, aged(new_id("toy", "0" * 8).text, 90_000)):
        assert (await other.http.get(f"/v1/videos/{job_id}")).status_code == 404
    assert (await other.http.get("/v1/videos/sync")).status_code == 405


async def test_the_job_of_a_killed_sibling_says_that_it_is_lost(start):
    holder, other = await start(2)
    job = await holder.create()
    await other.reaches(job, status="in_progress")
    await holder.kill()
    lost = await other.videos.poll(job.id)
    assert (lost.status, lost.error.code, lost.created_at) == ("failed", "JobLost", job.created_at)
    assert (await refusal(other.content(job))).code == "JobLost"


async def test_a_silent_sibling_is_doubted_before_its_jobs_count_as_lost(start, monkeypatch):
    monkeypatch.setattr(siblings, "_ANSWER_SECONDS", 0.2)
    with listen() as silent:
        worker = await start(siblings=[silent.getsockname()[1]])
        job_id = aged(new_id("toy", "0" * 8).text, 100)
        error = await refusal(worker.videos.retrieve(job_id))
        assert (error.code, error.response.headers["retry-after"]) == ("WorkerUnreachable", "16")
        assert "did not answer" in (await worker.http.get("/v1/videos")).headers["warning"]
        monkeypatch.setattr(siblings, "DOUBT_SECONDS", 0.1)
        assert (await worker.videos.retrieve(job_id)).error.code == "JobLost"


async def test_a_new_job_is_not_called_lost_while_dns_may_lack_its_worker(start):
    _, worker = await start(2)
    job = await (await start()).create()
    assert (await refusal(worker.videos.retrieve(job.id))).code == "WorkerUnreachable"


async def test_a_restarted_worker_keeps_its_videos_and_fails_what_was_unfinished(start):
    before = await start()
    done, unfinished = await before.made(), await before.create()
    video = await before.content(done)
    await before.kill()
    after = await start(jobs_dir=before.folder)
    assert (await after.reaches(unfinished, status="failed")).error.code == "JobLost"
    assert await after.content(done) == video


async def test_the_jobs_of_a_worker_whose_rank_died_name_that_cause(worker):
    job = await worker.create()
    worker.supervisor.fail(Failure(Reason.RANK_DIED, "It died."))
    error = (await worker.reaches(job, status="failed")).error
    assert (error.code, "RankDied" in error.message) == ("JobLost", True)


async def test_an_ending_worker_waits_until_its_videos_are_collected_through_a_sibling(start):
    holder, other = await start(2)
    jobs = [await holder.create(), await holder.create()]
    holder.supervisor.draining = True
    drained = asyncio.create_task(holder.jobs.drain())
    assert (await refusal(holder.create())).code == "Draining"
    holder.rank.automatic = True
    holder.rank.finish()
    for job in jobs:
        await other.reaches(job, status="completed")
        await other.http.get(f"/v1/videos/{job.id}/content", headers={"Range": "bytes=0-9"})
        assert (await holder.http.get("/readyz")).is_success
        assert not drained.done()
        await other.content(job)
    await asyncio.wait_for(drained, 30)
    assert (await holder.http.get("/readyz")).status_code == 503


async def test_an_ending_worker_does_not_wait_for_ever_for_a_client(worker, monkeypatch):
    monkeypatch.setattr("diffusion_api.names.COLLECTION_SECONDS", 0.3)
    await worker.made()
    await asyncio.wait_for(worker.jobs.drain(), 30)


async def test_a_result_expires_and_an_unfinished_job_does_not(start):
    worker = await start(jobStore={"ttlSeconds": 1})
    worker.rank.automatic = True
    done = await worker.create()
    await until(lambda: worker.metric("jobs_total", status="completed"))
    worker.rank.automatic = False
    unfinished = await worker.create()
    await until(lambda: files_in(worker.folder) == ["leases"])
    assert (await refusal(worker.videos.retrieve(done.id))).status_code == 404
    assert [job.id async for job in worker.videos.list()] == [unfinished.id]


async def test_max_size_refuses_new_jobs_until_one_is_deleted(start):
    worker = await start(jobStore={"maxSize": "20Ki"})
    job = await worker.made(size="64x64")
    error = await refusal(worker.create())
    assert (error.status_code, error.code, "maxSize" in error.message) == (507, "JobStoreFull", True)
    assert len(await worker.content(job)) > 20 * 1024
    await worker.videos.delete(job.id)
    await worker.made()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("NOT RUN: this user cannot mount a small disk.")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


async def test_a_full_disk_refuses_new_jobs_and_loses_no_finished_one(small_disk, start, monkeypatch):
    monkeypatch.setattr(store, "RESERVE_BYTES", 2**16)
    worker = await start(jobs_dir=small_disk / "jobs")
    earlier, under_way = await worker.made(seed=1), await worker.create(seed=1)
    await worker.reaches(under_way, status="in_progress")
    with suppress(OSError):
        (small_disk / "filler").write_bytes(os.urandom(2**20))
    assert (await refusal(worker.create())).status_code == 507

    worker.rank.finish()
    await worker.reaches(under_way, status="completed")
    video = await worker.content(earlier)
    assert (await worker.content(under_way), files_in(worker.folder).count("videos")) == (video, 1)

    (small_disk / "filler").unlink()
    await until(lambda: files_in(worker.folder) == ["ended"] * 2 + ["videos"] * 2)
    assert await worker.content(under_way) == video
    await worker.made()
