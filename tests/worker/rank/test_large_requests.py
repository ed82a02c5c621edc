"""Under offload.mode: auto, what `/v1/models` offers is served, and what cannot fit gets a 400."""

import asyncio
import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from diffusion_api.http.errors import CANCELLED_STATUS
from diffusion_worker.media.values import RequestSize
from diffusion_worker.pipelines import batches
from diffusion_worker.planner import preflight
from diffusion_worker.platforms.emulated_memory import CountedMemory
from diffusion_worker.rank.request_room import Loan, Phase, RequestCost, RequestRoom
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.sources.model_files import ModelFiles
from tests.support import levels_apart
from tests.worker.harness import (
    component,
    config_for,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    started,
)
from tests.worker.in_process import Served
from tests.worker.pod import pod
from tests.worker.rank.auto import MIB, REQUEST, auto, heavy_flux

pytestmark = pytest.mark.slow
# A device for each choice. The model has 12 MiB of weights, of which the DiT has 8.
DEVICES = {"no offload": 17, "streaming only the text encoders": 11.5, "streaming with": 7}


@pytest.fixture(scope="module")
def folder(saved):
    return saved(heavy_flux)


@contextmanager
def worker(folder, mebibytes, **serving):
    fields = auto(mebibytes * MIB, serving=serving)
    with started(folder, **fields) as rank_worker:
        yield rank_worker, Served(folder, rank_worker, fields)


def ask(served, width, height, **fields):
    body = {"prompt": REQUEST["prompt"], "seed": 7, "num_inference_steps": 3, "size": f"{width}x{height}"}
    body |= {"extra_params": {"max_sequence_length": 16}} | fields
    return served.http.post("/v1/images/generations", json=body)


def largest_offered(served):
    sizes = served.card()["sizes"]
    step = sizes["multiple_of"]
    width = math.isqrt(sizes["max_pixels"]) // step * step
    return width, sizes["max_pixels"] // width // step * step


def residency(rank_worker):
    report = rank_worker.report()
    return [(part.resident_bytes, part.device_bytes) for part in report.components], report.ring_bytes


@pytest.mark.parametrize("choice", DEVICES)
def test_the_largest_offer_evicts_blocks_gives_the_right_image_and_the_blocks_return(choice, folder):
    with worker(folder, DEVICES[choice]) as (rank_worker, served):
        assert rank_worker.report().choice.startswith(f"Chose {choice}")
        before, (width, height) = residency(rank_worker), largest_offered(served)
        assert 3 * 32 * 32 < width * height < 2048 * 2048
        assert ask(served, width, height).status_code == 200
        expected = plain(load_plain(folder), REQUEST | {"width": width, "height": height})
        assert levels_apart(served.made.astype(int), expected) <= 1
        evicted = rank_worker.report().evicted_blocks
        assert (evicted > 0, rank_worker.report().reruns, residency(rank_worker)) == (True, 0, before)
        assert ask(served, 32, 32).status_code == 200
        assert (rank_worker.report().evicted_blocks, reasons(rank_worker)) == (evicted, [])


def test_module_mode_offers_only_what_fits_beside_its_largest_component(folder):
    with worker(folder, 10.6) as (rank_worker, served):
        assert rank_worker.report().choice.startswith("Chose module mode")
        width, height = largest_offered(served)
        assert (ask(served, width, height).status_code, width * height >= 1.9 * 32 * 32) == (200, True)


def test_ten_images_of_the_largest_size_are_made_in_batches_and_equal_those_of_one_batch(folder):
    with worker(folder, 4) as (rank_worker, served):
        width, height, seen = *largest_offered(served), []
        rank_worker.runner.on_step = lambda: seen.append(rank_worker.runner.progress.fraction)
        assert ask(served, width, height, n=10).status_code == 200
        assert (rank_worker.report().reruns, seen) == (0, pytest.approx([n / 30 for n in range(30)]))
    arguments = REQUEST | {"width": width, "height": height, "num_images_per_prompt": 10}
    assert levels_apart(served.made.astype(int), plain(load_plain(folder), arguments)) <= 1


def test_what_cannot_fit_gets_a_400_and_the_worker_is_as_before(folder, monkeypatch):
    with worker(folder, 7) as (rank_worker, served):
        before, reply = residency(rank_worker), ask(served, 512, 512)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["param"]) == (400, "DeviceOutOfMemory", "size")
        assert residency(rank_worker) == before
        assert difference(generate(rank_worker, REQUEST), plain(load_plain(folder), REQUEST)) <= 1e-4
        # Another process may have taken the memory, and then another worker could serve the request.
        monkeypatch.setattr(CountedMemory, "has_neighbours", lambda _: True)
        assert ask(served, 512, 512).status_code == 500


def test_a_request_that_is_cancelled_between_its_batches_gives_the_blocks_back(folder):
    with worker(folder, 17) as (rank_worker, served):
        before, runner = residency(rank_worker), rank_worker.runner

        def cancel_in_the_second_batch():
            if runner.progress.batch[0]:
                raise RequestError(CANCELLED_STATUS, "The request was cancelled.")

        runner.on_step = cancel_in_the_second_batch
        assert ask(served, *largest_offered(served), n=2).status_code == CANCELLED_STATUS
        assert (rank_worker.report().evicted_blocks > 0, residency(rank_worker)) == (True, before)
        assert difference(generate(rank_worker, REQUEST), plain(load_plain(folder), REQUEST)) <= 1e-4


def test_a_request_that_needs_more_than_its_size_suggests_runs_again_with_all_the_room(folder):
    with worker(folder, 17) as (rank_worker, served):
        hungry = rank_worker.runner.pipeline.vae.decoder
        with hungry.register_forward_pre_hook(
            lambda *_: torch.ones(8 * MIB, dtype=torch.uint8).any() and None
        ):
            assert ask(served, 32, 32).status_code == 200
        assert rank_worker.report().reruns == 1
    assert levels_apart(served.made.astype(int), plain(load_plain(folder), REQUEST)) <= 1


def test_the_longest_and_largest_video_that_is_offered_is_served(saved):
    serving = {"defaults": {"size": "32x32", "frames": 5}, "warmup": {}}
    with started(saved("wan21"), **auto(64 * MIB, serving=serving)) as rank_worker:
        size = 2 * rank_worker.report().budget.peak_bytes
    with started(saved("wan21"), **(fields := auto(size, serving=serving))) as rank_worker:
        served = Served(saved("wan21"), rank_worker, fields)
        frames, (width, height) = served.card()["frames"], largest_offered(served)
        most = frames["max"] - (frames["max"] - 1) % frames["step"]
        assert (5 < most < 257, len(served.result({}, size=f"{width}x{height}", num_frames=most))) == (
            True,
            most,
        )


async def test_a_large_request_waits_for_the_other_lanes_and_all_get_their_own_image(folder):
    requests = [REQUEST, REQUEST | {"width": 96, "height": 64}, REQUEST | {"width": 48}, REQUEST]
    async with pod(folder, **auto(8 * MIB, serving={"maxConcurrentRequests": 3})) as running:
        images = await asyncio.gather(*map(running.draw, requests))
        assert running.report.evicted_blocks > 0
    reference = load_plain(folder)
    assert (
        max(difference(image, plain(reference, each)) for image, each in zip(images, requests, strict=True))
        <= 1e-4
    )


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_eviction_costs_host_memory_only_where_the_checkpoint_cannot_be_read_again(quantization, folder):
    with started(folder, **auto(64 * MIB), quantization=quantization, fallbackPolicy="Fail") as rank_worker:
        report, dit = rank_worker.report(), component(rank_worker, "transformer")
    assert (report.backend, dit.placement, dit.pinned_bytes) == ("none", "device", 0)
    kept = dit.resident_bytes if quantization == "int8" else 0
    assert report.host_bytes == report.evictable_host_bytes == pytest.approx(kept, rel=0.1)
    needs = preflight.plan(
        config_for(folder, **auto(None), quantization=quantization), ModelFiles(folder)
    ).needs
    assert needs.unpinned_memory_bytes > report.evictable_host_bytes


ROOM = RequestRoom(
    RequestCost(RequestSize(100, 1, 1), (Phase(0, 1000),)), free=1100, evictable=3300, may_rerun=True
)


@pytest.mark.parametrize(
    ("size", "loan"),
    [
        ((100, 1, 1), (0, 1)),
        ((50, 1, 2), (0, 2)),
        ((200, 1, 1), (1100, 1)),
        ((100, 1, 3), (2200, 3)),
        ((150, 1, 10), (2200, 2)),
    ],
)
def test_a_loan_grows_with_the_request(size, loan):
    assert ROOM.loans_for(RequestSize(*size))[0] == pytest.approx(Loan(*loan), abs=1)


def test_ranks_that_run_a_request_together_never_run_it_again():
    assert len(replace(ROOM, may_rerun=False).loans_for(RequestSize(200, 1, 1))) == 1


def test_such_ranks_borrow_all_that_there_is_for_files_that_were_not_measured():
    room = replace(ROOM, may_rerun=False, has_further_files=True)
    assert room.loans_for(RequestSize(100, 1, 1)) == [Loan(ROOM.evictable, 1)]


def test_batches_share_out_the_labels_and_never_repeat_a_seed():
    parts = batches.split(RequestParams("generate", {"class_labels": [1, 2, 3], "batch_size": 3}, 7), 2)
    assert [part.arguments for part in parts] == [
        {"class_labels": [1, 2], "batch_size": 2},
        {"class_labels": [3], "batch_size": 1},
    ]
    assert (parts[0].seed, len({part.seed for part in parts})) == (7, 2)
