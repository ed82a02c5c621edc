"""Video jobs through the gateway, with OpenAI's client."""

import asyncio

import openai
import pytest

from diffusion_api.load import Load
from tests.gateway.harness import KEYED
from tests.worker.job_replicas import frames_of, until


async def make(gateway, model):
    job = await gateway.client.videos.create_and_poll(model=model, prompt="a river", poll_interval_ms=10)
    assert job.status == "completed"
    return job


async def automatic(world, name, **options):
    worker = await world.worker(name, video=True, **options)
    worker.rank.automatic = True
    return worker


@pytest.mark.parametrize("name", ["toy", "team/toy"])
async def test_a_job_is_found_again_by_its_id_at_another_gateway(name, world):
    first, second = await world.gateway(), await world.gateway()
    for each in ("toy", "team/toy"):
        world.apply(each)
        await automatic(world, each)
    job = await make(first, name)
    assert (job.model, job.id.startswith(f"video_{name.replace('/', '.')}_")) == (name, True)
    video = (await second.client.videos.download_content(job.id)).content
    part = await second.http.get(f"/v1/videos/{job.id}/content", headers={"Range": "bytes=4-7"})
    assert (len(frames_of(video)), part.status_code, part.content) == (9, 206, video[4:8])
    assert (await second.client.videos.delete(job.id)).id == job.id
    with pytest.raises(openai.NotFoundError):
        await first.client.videos.retrieve(job.id)


def create(gateway):
    return asyncio.ensure_future(gateway.client.videos.create(model="toy", prompt="a river"))


async def test_jobs_that_come_together_get_their_ids_at_once_and_are_spread(world, gateway):
    workers = [await world.worker(video=True) for _ in range(3)]
    await asyncio.gather(*(create(gateway) for _ in range(9)))
    assert [len(worker.supervisor.traces) for worker in workers] == [3, 3, 3]


async def test_a_job_for_which_no_worker_has_a_place_waits_and_counts_as_demand(world, gateway, monkeypatch):
    monkeypatch.setattr("diffusion_operator.gateway.job_routes._ALL_FULL_SECONDS", 0.05)
    jobs = asyncio.gather(*(create(gateway) for _ in range(3)))
    await until(lambda: gateway.model().requests == 3)
    for left in (1, 0):
        world.show((await world.worker(video=True, queueSize=1, announce=False)).pod)
        await until(lambda: gateway.model().requests == left)  # noqa: B023
    assert len(await jobs) == 3


async def test_a_worker_that_once_fails_to_give_its_load_is_asked_again(world, gateway, monkeypatch):
    await automatic(world, "toy")
    parse, garbled = Load.parse, [b""]
    monkeypatch.setattr(Load, "parse", lambda text: parse(garbled.pop() if garbled else text))
    await make(gateway, "toy")
    assert garbled == []


async def test_a_list_with_a_wrong_key_is_a_401(world, gateway):
    world.apply(**KEYED)
    await automatic(world, "toy", key="other")
    with pytest.raises(openai.AuthenticationError):
        await gateway.client.videos.list()


async def test_a_video_is_made_while_its_client_waits(world, gateway):
    await automatic(world, "toy")
    reply = await gateway.http.post("/v1/videos/sync", data={"model": "toy", "prompt": "a", "seed": 3})
    assert (reply.headers["x-seed"], len(frames_of(reply.content))) == ("3", 9)


async def test_an_ending_pod_is_still_asked_about_its_job(world, gateway):
    worker = await automatic(world, "toy")
    job = await make(gateway, "toy")
    worker.pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    worker.supervisor.draining = True
    world.show(worker.pod)
    assert len(frames_of((await gateway.client.videos.download_content(job.id)).content)) == 9


async def test_a_job_that_ended_with_its_worker_wakes_nothing(world, gateway):
    worker = await automatic(world, "toy")
    job = await make(gateway, "toy")
    world.show(worker.pod, deleted=True)
    with pytest.raises(openai.NotFoundError, match=r"serving\.jobStore\.uri"):
        await gateway.client.videos.retrieve(job.id)


async def test_asking_for_a_job_in_a_shared_store_wakes_one_worker(world, gateway, tmp_path):
    store = {"jobStore": {"uri": "pvc://jobs"}}
    (tmp_path / "jobs").mkdir()
    world.apply("team/toy", serving=store)
    old = await automatic(world, "team/toy", **store)
    job, model = await make(gateway, "team/toy"), gateway.model("team/toy")
    world.show(old.pod, deleted=True)
    asking = asyncio.gather(*(gateway.client.videos.retrieve(job.id) for _ in range(3)))
    await until(lambda: model.waiting == 3)
    assert model.requests == 1
    await automatic(world, "team/toy", **store)
    assert [found.status for found in await asking] == ["completed"] * 3


async def test_the_list_pages_through_all_models_and_keeps_a_key_from_other_namespaces(world, gateway):
    world.apply("team/open")
    world.apply("team/locked", **KEYED)
    for name in ("toy", "team/open"):
        await automatic(world, name)
    locked = await automatic(world, "team/locked", key="key")
    made = [(await make(gateway, name)).id for name in ("toy", "team/open", "team/locked", "toy")]

    assert [job.id async for job in gateway.client.videos.list(limit=1)] == [made[3], made[1], made[0]]
    assert "?model=" in (await gateway.http.get("/v1/videos")).headers["warning"]
    assert locked.metric("requests_total", route="/v1/videos", code="200") == 1  # The creation.
    named = gateway.client.videos.list(extra_query={"model": "team/locked"})
    assert [job.id async for job in named] == [made[2]]
    assert (await gateway.http.get("/v1/videos", params={"model": "team/locked"})).status_code == 401


@pytest.mark.parametrize(
    "path", ["video_x", "video_toy_" + "0" * 53, "..%2Fmetrics", "video_a.b_" + "0" * 54]
)
async def test_an_id_of_no_job_is_a_404(path, gateway):
    reply = await gateway.http.get(f"/v1/videos/{path}")
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "video_not_found")
