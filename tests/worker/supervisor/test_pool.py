"""How a pool's supervisor serves a changing set of members. The tests play the rank, but for the last."""

import asyncio
import os
import resource
import shutil
import signal
from functools import partial

import psutil
import pytest

from diffusion_api import load
from diffusion_api.load import Load
from diffusion_api.reasons import Failure, Reason
from diffusion_worker.pipelines import outputs
from diffusion_worker.protocol import (
    DropModel,
    LoadModel,
    ModelReady,
    ModelReport,
    RequestOutput,
    RunRequest,
    TierChanged,
    WakeModel,
)
from diffusion_worker.request_error import RequestError
from diffusion_worker.sources import cache_ledger, fetcher
from diffusion_worker.supervisor import live_source, model, rank_process, supervisor, suspects
from tests.mock_hub import REPO, Hub
from tests.worker.job_replicas import CAPABILITIES, until
from tests.worker.pod import Forked
from tests.worker.pools import Ranks, manifest, member, pool
from tests.worker.sources.volumes import version
from tests.worker.warm import SERVING

AB = {"a": member(), "b": member(serving={"aliases": ["dall-e-3"]})}
_TO_UINT8 = outputs.to_uint8
ROUTED = {load.MODEL_HEADER: "team/a"}
CACHED = {"cache": {"promptEmbeddings": True}}  # A change that needs a new load.


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(live_source, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(live_source, "REMOVAL_SECONDS", 0.05)
    monkeypatch.setattr(model, "FIRST_RETRY_SECONDS", 3600)
    monkeypatch.setattr(suspects, "FIRST_PAUSE_SECONDS", 3600)


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(supervisor, "RankProcess", ranks := Ranks())
    return ranks


@pytest.fixture
async def two(ranks, tmp_path):
    async with pool(tmp_path, AB, serving={"queueSize": 1, "jobStore": {"leaseSeconds": 3}}) as running:
        await running.serves("a", "b")
        yield running


def error_in(reply):
    return reply.status_code, reply.json()["error"]["code"]


async def test_a_pool_with_no_member_is_ready(ranks, tmp_path):
    async with pool(tmp_path, {}) as empty:
        await until(lambda: empty.supervisor.ready)
        assert ((await empty.get("/status"))["members"], (await empty.get("/load"))["tiers"]) == ([], {})
        assert "no members" in (await empty.draw("a")).json()["error"]["message"]


async def test_a_request_reaches_the_member_that_it_names(two, ranks):
    for asked, headers in (("a", None), ("dall-e-3", None), (None, ROUTED), ("team/a", ROUTED)):
        assert (await two.draw(asked, headers)).is_success
    assert ranks.got(RunRequest) == ["a", "b", "a", "a"]
    assert [two.metric("model_switches_total", model=name) for name in "ab"] == [1, 1]
    assert [card["id"] for card in (await two.get("/v1/models"))["data"]] == ["a", "b"]
    assert (await two.get("/v1/models/dall-e-3"))["id"] == "b"


@pytest.mark.parametrize(
    ("asked", "status", "words"),
    [
        (None, 400, "model is required, because this is a pool. Use one of: a, b."),
        ("nobody", 404, "This pool does not serve 'nobody'. Use one of: a, b."),
        (AB["a"]["model"]["uri"], 400, "Several members"),
        (5, 400, "valid string"),
    ],
    ids=["none", "unknown", "a shared URI", "no text"],
)
async def test_a_name_that_picks_no_member_is_refused_with_advice(two, asked, status, words):
    reply = await two.draw(asked)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


async def test_a_gateways_client_can_neither_reach_nor_learn_of_another_member(two, ranks):
    replies = [await two.draw("dall-e-3", ROUTED), await two.draw(None, {load.MODEL_HEADER: "dall-e-3"})]
    assert [(reply.status_code, "a, b" in reply.text) for reply in replies] == [(404, False)] * 2
    assert [card["id"] for card in (await two.get("/v1/models", headers=ROUTED))["data"]] == ["a"]


async def test_each_member_has_its_own_limit_on_a_body(two, ranks):
    two.write(AB | {"a": member(serving={"limits": {"maxBodyBytes": 1024}})})
    await until(lambda: two.supervisor.models["a"].config.serving.limits.max_body_bytes == 1024)
    assert [(await two.draw(name, prompt="a" * 2000)).status_code for name in "ab"] == [413, 200]
    assert ranks.got(LoadModel).count("a") == 1


async def test_requests_wait_for_a_new_member_and_take_no_place_from_the_others(two, ranks):
    ranks.held.add((LoadModel, "c"))
    two.write(AB | {"c": member()})
    await until(lambda: "c" in ranks.got(LoadModel))
    waiting = [two.draw("c"), two.draw("c")]
    await until(lambda: two.supervisor.cold_requests == 2)
    seen = Load.model_validate(await two.get("/load"))
    assert (seen.requests, seen.has_room, seen.tiers) == (2, True, {"a": "host", "b": "host"})
    assert [(await two.draw(name)).status_code for name in "ac"] == [200, 429]
    assert (await two.draw("c", n="many")).status_code == 400
    ranks.release(LoadModel, "c")
    assert [(await each).status_code for each in waiting] == [200, 200]


async def test_a_member_that_a_request_waits_for_is_loaded_next(two, ranks):
    ranks.held.add((LoadModel, "c"))
    two.write(AB | {"c": member()})
    await until(lambda: "c" in ranks.got(LoadModel))
    two.write(AB | {name: member() for name in "cdef"})
    await until(lambda: "f" in two.supervisor.models and two.supervisor.models["f"].next.files)
    waiting = two.draw("f")
    await until(lambda: two.supervisor.cold_requests)
    ranks.release(LoadModel, "c")
    assert ((await waiting).is_success, ranks.got(LoadModel)[2:4]) == (True, ["c", "f"])


async def test_a_member_on_the_disk_is_woken_beside_a_load_and_while_others_serve(two, ranks):
    ranks.held |= {(WakeModel, "a"), (LoadModel, "c")}
    ranks.say(TierChanged(ranks.key("a"), "disk"))
    two.write(AB | {"c": member()})
    await until(lambda: "c" in ranks.got(LoadModel))
    assert two.metric("model_tier", model="a", tier="disk") == 1
    waiting = two.draw("a")
    await until(lambda: ranks.got(WakeModel))
    assert (await two.draw("b")).is_success
    ranks.release(WakeModel, "a")
    assert ((await waiting).is_success, ranks.got(RunRequest)) == (True, ["b", "a"])


async def test_a_changed_member_serves_its_old_version_until_the_new_one_is_ready(two, ranks):
    old, digest = ranks.key("a"), two.summaries()["a"].live_digest
    ranks.held |= {(LoadModel, "a"), (RunRequest, "a")}
    two.write(AB | {"a": member(**CACHED)})
    await until(lambda: ranks.key("a") != old)
    accepted = [two.draw("a"), two.draw("a")]
    await until(lambda: len(two.supervisor.requests) == 2)
    assert two.summaries()["a"].live_digest == digest
    ranks.release(LoadModel, "a")
    await until(lambda: two.summaries()["a"].live_digest != digest)
    assert ranks.got(DropModel) == []
    ranks.release(RunRequest, "a")
    await asyncio.gather(*accepted)
    await two.draw("a")
    sent = [(type(each), each.model) for each in ranks.sent if isinstance(each, RunRequest | DropModel)]
    assert sent == [(RunRequest, old), (RunRequest, old), (DropModel, old), (RunRequest, ranks.key("a"))]


async def test_a_change_that_fails_to_load_leaves_the_old_version_serving(two, ranks):
    two.write(AB | {"a": member("/absent")})
    assert (await two.error_of("a")).reason == "ModelNotFound"
    assert (await two.get("/status/a"))["liveError"]["reason"] == "ModelNotFound"
    assert (await two.draw("a")).is_success


async def test_a_removed_member_finishes_its_requests_and_takes_no_more(two, ranks):
    ranks.held.add((RunRequest, "b"))
    accepted = [two.draw("b"), two.draw("b")]
    await until(lambda: len(two.supervisor.requests) == 2)
    two.write({"a": member()})
    await until(lambda: "b" not in two.summaries())
    assert ((await two.draw("b")).status_code, ranks.got(DropModel)) == (404, [])
    ranks.release(RunRequest, "b")
    assert [(await each).status_code for each in accepted] == [200, 200]
    assert (ranks.got(DropModel), two.metric("model_loads_total", model="b")) == (["b"], None)


async def test_the_cache_may_prune_a_download_once_its_last_member_is_gone(ranks, tmp_path, monkeypatch):
    def commits_after_pruning():
        cache_ledger.prune(tmp_path, 0)
        return {snapshot.name for snapshot in tmp_path.glob("models--*/snapshots/*")}

    with Hub({}) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        shared, own = hub.publish(version(1)), hub.publish(version(2))
        commits = {"a": shared, "b": shared, "c": own}
        members = {name: member(model={"uri": f"hf://{REPO}@{commit}"}) for name, commit in commits.items()}
        async with pool(tmp_path, members) as running:
            await running.serves(*members)
            assert commits_after_pruning() == {shared, own}
            running.write({"a": members["a"]})
            await until(lambda: own not in commits_after_pruning())
            assert commits_after_pruning() == {shared}


@pytest.mark.parametrize("field", ["loras", "loraFolder"])
async def test_the_cache_keeps_a_lora_for_a_running_job_and_may_then_prune_it(
    field, ranks, tmp_path, monkeypatch
):
    def is_kept():
        cache_ledger.prune(tmp_path, 0)
        return any(tmp_path.glob("models--*/snapshots/*/ink.safetensors"))

    with Hub({"ink.safetensors": b"ink"}) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        spec, text = member(), f"hf://{REPO}"
        spec["model"][field] = [{"name": "ink", "uri": text}] if field == "loras" else text
        async with pool(tmp_path, {"video": spec, "a": member()}) as running:
            await running.serves("video")
            ranks.held.add((RunRequest, "video"))
            body = {"prompt": "a river", "model": "video", "lora": {"name": "ink"}}
            assert (await running.http.post("/v1/videos", json=body)).is_success
            running.write({"a": member()})
            await until(lambda: "video" not in running.summaries())
            assert is_kept()
            ranks.release(RunRequest, "video")
            await until(lambda: not is_kept())


async def test_a_manifest_that_is_written_in_halves_removes_no_member(two, ranks, monkeypatch):
    monkeypatch.setattr(live_source, "REMOVAL_SECONDS", 3600)
    readings, read = [], two.origin.source.read
    monkeypatch.setattr(two.origin.source, "read", lambda: readings.append(read()) or readings[-1])
    two.write({"a": member()})
    await until(lambda: any(each.models and "b" not in each.models for each in readings))
    two.write(AB | {"c": member()})
    await two.serves("c")
    assert ranks.got(DropModel) == []


async def test_a_change_to_the_pool_itself_is_reported_and_its_members_still_follow(two):
    two.file.write_text(manifest(AB | {"c": member()}, serving={"queueSize": 5}))
    await two.serves("c")
    assert (await two.get("/status"))["liveError"]["reason"] == "RestartNeeded"


async def test_a_broken_or_invalid_member_fails_alone_with_its_reason(two, ranks):
    ranks.held.add((LoadModel, "c"))
    two.write(AB | {"c": member(), "d": member(parallel={"dataParallelSize": 2})})
    await until(lambda: "c" in ranks.got(LoadModel))
    waiting = two.draw("c")
    await until(lambda: two.supervisor.cold_requests)
    ranks.fail("c")
    assert (error_in(reply := await waiting), "secret" in reply.text) == ((503, "LoadFailed"), False)
    assert (await two.get("/status/c"))["error"]["message"] == "/secret/path is broken."
    assert (await two.error_of("d")).reason == "NotSupportedInPool"
    assert (list((await two.get("/load"))["tiers"]), (await two.draw("a")).is_success) == (["a", "b"], True)


async def test_a_broken_member_is_tried_again_after_ever_longer_pauses(two, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "FIRST_RETRY_SECONDS", 0.01)
    two.write(AB | {"c": member(tmp_path / "late")})
    await until(lambda: (two.metric("model_failures_total", model="c") or 0) >= 3)
    assert two.supervisor.models["c"]._retry_seconds >= 0.04
    (tmp_path / "late").symlink_to(AB["a"]["model"]["uri"].removeprefix("file://"))
    await two.serves("c")


async def test_a_member_whose_files_have_changed_is_loaded_again_at_once(two, ranks):
    ranks.fail("a", Reason.CHECKPOINT_CHANGED)
    await until(lambda: ranks.got(LoadModel).count("a") == 2)
    assert (await two.draw("a")).is_success


@pytest.mark.parametrize(("loads", "status"), [(True, 200), (False, 503)])
async def test_requests_that_find_their_members_files_changed_wait_for_its_new_load(
    loads, status, two, ranks
):
    ranks.held |= {(RunRequest, "a"), (LoadModel, "a")}
    accepted = [two.draw("a"), two.draw("a")]
    await until(lambda: len(two.supervisor.requests) == 2)
    (running,) = ranks.unanswered
    ranks.fail("a", Reason.CHECKPOINT_CHANGED)
    ranks.say(RequestOutput(running.request_id, RequestError(503, "It is gone."), SERVING))
    await until(lambda: ranks.got(LoadModel).count("a") == 2 and two.supervisor.cold_requests == 2)
    ranks.release(RunRequest, "a")
    ranks.release(LoadModel, "a") if loads else ranks.fail("a")
    assert [(await each).status_code for each in accepted] == [status] * 2


async def test_a_request_is_not_run_on_new_files_that_hold_another_kind_of_model(two, ranks):
    ranks.held |= {(WakeModel, "a"), (LoadModel, "a")}
    ranks.say(TierChanged(ranks.key("a"), "disk"))
    waiting = two.draw("a")
    await until(lambda: ranks.got(WakeModel))
    ranks.fail("a", Reason.CHECKPOINT_CHANGED)
    await until(lambda: ranks.got(LoadModel).count("a") == 2)
    ranks.say(ModelReady(ranks.key("a"), SERVING, CAPABILITIES))
    assert (error_in(await waiting), ranks.got(RunRequest)) == ((503, "CheckpointChanged"), [])


async def test_a_member_whose_load_ends_the_rank_is_kept_from_the_next_one(two, ranks):
    ranks.deadly.add((LoadModel, "c"))
    two.write(AB | {"c": member()})
    assert (await two.error_of("c")).reason == "RankDied"
    assert [(await two.draw(name)).status_code for name in "abc"] == [200, 200, 503]
    assert (ranks.launches, ranks.got(LoadModel).count("c"), two.supervisor.ready) == (2, 1, True)


async def test_a_member_whose_requests_end_the_rank_twice_in_a_row_is_kept_from_the_next_one(two, ranks):
    ranks.deadly.add((RunRequest, "a"))
    for _ in range(4):
        assert error_in(await two.draw("a")) == (503, "RankDied")
        assert (await two.draw("b")).is_success
    assert (ranks.launches, two.metric("rank_restarts_total"), two.summaries()["b"].error) == (3, 2, None)


async def test_a_member_that_hangs_as_it_loads_fails_alone(ranks, tmp_path):
    ranks.held.add((LoadModel, "a"))
    async with pool(tmp_path, AB, serving={"stallTimeoutSeconds": 1}) as running:
        assert (await running.error_of("a")).reason == "EngineStuck"
        await running.serves("b")


async def test_a_loads_progress_renews_the_time_limit_of_a_wake_that_may_wait_for_it(two, ranks, monkeypatch):
    ranks.held |= {(WakeModel, "a"), (LoadModel, "c")}
    ranks.say(TierChanged(ranks.key("a"), "disk"))
    two.write(AB | {"c": member()})
    await until(lambda: "c" in ranks.got(LoadModel))
    waiting, renewed = two.draw("a"), set()
    await until(lambda: ranks.got(WakeModel))
    monkeypatch.setattr(two.supervisor, "_watch_move", lambda loaded: renewed.add(loaded.name))
    ranks.say(ModelReport(ranks.key("c"), SERVING.model_copy(update={"stage": "Loading"})))
    assert await until(lambda: renewed) == {"a", "c"}
    ranks.release(WakeModel, "a")
    assert (await waiting).is_success


async def test_a_member_that_has_ended_the_container_twice_is_kept_from_the_next_one(ranks, tmp_path):
    strikes, left = tmp_path / "strikes", tmp_path / "left"
    ranks.held.add((LoadModel, "a"))
    for count in (1, 2):
        async with pool(tmp_path, {"a": member()}, strikes):
            await until(lambda count=count: len(ranks.got(LoadModel)) == count)
            shutil.copy(strikes, left)
        left.replace(strikes)  # A container that is killed tidies nothing up.
    async with pool(tmp_path, AB, strikes) as running:
        await running.serves("b")
        assert (running.summaries()["a"].error.reason, ranks.got(LoadModel).count("a")) == ("RankDied", 2)


async def test_jobs_record_their_members_and_a_gateway_sees_only_its_own(two):
    two.write({"video-b": member(), "video-a": member()})
    await two.serves("video-a", "video-b")
    made = []
    for name in ("video-b", "video-a"):
        made.append((await two.http.post("/v1/videos", json={"prompt": "a river", "model": name})).json())
    listed = (await two.get("/v1/videos"))["data"]
    assert [job["model"] for job in listed] == ["video-a", "video-b"]
    routed = {load.MODEL_HEADER: "video-b"}
    assert [job["id"] for job in (await two.get("/v1/videos", headers=routed))["data"]] == [made[0]["id"]]
    assert (await two.http.get(f"/v1/videos/{made[1]['id']}", headers=routed)).status_code == 404


async def test_a_job_whose_rank_is_lost_runs_again_on_its_own_member(two, ranks):
    two.write({"video-a": member(), "video-b": member()})
    await two.serves("video-a", "video-b")
    ranks.deadly.add((RunRequest, "video-b"))
    job = (await two.http.post("/v1/videos", json={"prompt": "a river", "model": "video-b"})).json()
    ranks.deadly.clear()

    async def is_completed():
        return (await two.get(f"/v1/videos/{job['id']}"))["status"] == "completed"

    await until(is_completed)
    assert ranks.got(RunRequest) == ["video-b"] * 2


async def test_a_free_job_of_a_removed_member_fails_and_runs_on_no_other(two, ranks):
    two.write({"video-a": member(), "video-b": member()})
    await two.serves("video-a", "video-b")
    ranks.held.add((RunRequest, "video-b"))
    job = (await two.http.post("/v1/videos", json={"prompt": "a river", "model": "video-b"})).json()
    two.write({"video-a": member()})
    await until(lambda: "video-b" not in two.summaries())
    ranks.say(Failure(Reason.RANK_DIED, "It died."))

    async def error():
        return (await two.get(f"/v1/videos/{job['id']}")).get("error")

    assert "video-b, is no longer served" in (await until(error))["message"]
    assert ranks.got(RunRequest) == ["video-b"]


async def test_a_free_job_whose_lora_cannot_be_fetched_holds_up_no_other(two, ranks, tmp_path, monkeypatch):
    def is_down(*_):
        raise Failure(Reason.DOWNLOAD_FAILED, "Its source is down.")

    (tmp_path / "ink.safetensors").touch()
    (spec := member())["model"]["loraFolder"] = f"file://{tmp_path}"
    two.write({"video": spec})
    await two.serves("video")
    ranks.held.add((RunRequest, "video"))
    body, fetch = {"prompt": "a river", "model": "video"}, fetcher.fetch_lora
    with_lora = (await two.http.post("/v1/videos", json=body | {"lora": {"name": "ink"}})).json()
    plain = (await two.http.post("/v1/videos", json=body)).json()
    monkeypatch.setattr(fetcher, "fetch_lora", is_down)
    ranks.held.clear()
    two.supervisor._dispatcher.fail_all(lambda: RequestError(503, "The worker has failed."))
    ranks.say(Failure(Reason.RANK_DIED, "It died."))

    async def is_completed(job):
        return (await two.get(f"/v1/videos/{job['id']}"))["status"] == "completed"

    await until(partial(is_completed, plain))
    monkeypatch.setattr(fetcher, "fetch_lora", fetch)
    await until(partial(is_completed, with_lora))
    runs = [each.params for each in ranks.sent if isinstance(each, RunRequest)]
    assert [[file.name for file in params.lora_files] for params in runs] == [["ink"], [], ["ink"]]


def _die_as_the_killer_loads(index):
    from diffusion_worker.rank.models import Models

    outputs.to_uint8 = _TO_UINT8  # HTTP needs bytes, where `Forked` would keep floats.
    # The members need more files than this soft limit leaves.
    open_now, most = psutil.Process().num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_now + 4, most))

    def load_or_die(self, model, message, load=Models._load):
        if message.model.startswith("killer"):
            os.kill(os.getpid(), signal.SIGKILL)
        load(self, model, message)

    Models._load = load_or_die


@pytest.mark.slow
async def test_a_real_rank_that_a_member_kills_is_replaced_and_gives_the_same_images(
    saved, tmp_path, monkeypatch
):
    monkeypatch.setattr(rank_process, "spawn", partial(Forked, prepare=_die_as_the_killer_loads))
    members = {"flux": member(flux := shutil.copytree(saved("flux"), tmp_path / "flux")), "toy": member()}

    async def images():
        asked = [running.draw(name, size="32x32", num_inference_steps=2, seed=1) for name in members]
        return [reply.json()["data"] for reply in await asyncio.gather(*asked)]

    async with pool(tmp_path, members) as running:
        before = await images()
        running.write(members | {"killer": member(saved("flux"))})
        assert (await running.error_of("killer")).message == "Rank 0 was killed by SIGKILL."
        assert (await images(), before[0] != before[1]) == (before, True)
        # A request that finds a file written to is served from the new load.
        os.utime(next(flux.glob("transformer/*.safetensors")), (0, 0))
        assert (await images(), running.metric("model_failures_total", model="flux")) == (before, 1)
