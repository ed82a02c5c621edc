"""Requests that run at the same time share each copy of a block, and nothing else."""

import asyncio
import random
import sys

import numpy as np
import pytest
import torch

from diffusion_worker.compat import torch_compat
from diffusion_worker.request_error import RequestError
from tests import zoo
from tests.worker.acceleration.caches import CACHES, cache
from tests.worker.harness import (
    BOTH,
    PHOTO,
    arguments_of,
    component,
    difference,
    load_plain,
    plain,
    reasons,
    started,
)
from tests.worker.pod import pod
from tests.worker.rank.budgets import budgeted, least_for
from tests.worker.rank.concurrency import THREE, concurrent, request, together
from tests.zoo import PICTURE

pytestmark = pytest.mark.slow


def unlike(arguments=PICTURE):
    prompt = {"prompt": "a square"} if "prompt" in arguments else {"class_labels": [2, 3]}
    size = {"width": 64} if "width" in arguments else {}
    return [
        request(arguments, 1, num_inference_steps=5),
        request(arguments, 2, guidance_scale=1.0, **prompt),
        request(arguments, 3, num_inference_steps=2, **size),
    ]


def check_as_alone(rank_worker, requests, **options):
    alone = [rank_worker.runner.run_unchecked(each) for each in requests]
    for ours, expected in zip(together(rank_worker, requests, **options), alone, strict=True):
        assert not isinstance(ours, Exception), ours
        assert difference(ours, expected) <= 1e-5
    return alone


MODULAR = ["modular-anima", "modular-qwen-image21", "modular-wan22", "modular-ltx25"]


@pytest.mark.parametrize("family", [*zoo.FAMILIES, *MODULAR])
@pytest.mark.sample("flux", "sdxl", "wan22", "modular-anima")
def test_unlike_requests_each_give_the_image_that_they_give_alone(family, saved, accelerator):
    with concurrent(saved(family), accelerator) as rank_worker:
        requests = unlike(arguments_of(family))
        alone = check_as_alone(rank_worker, requests)
        assert reasons(rank_worker) == []
        device = rank_worker.runner.pipeline.device
    assert difference(alone[0], plain(load_plain(saved(family), device), requests[0].arguments, 1)) <= 1e-4


@pytest.mark.parametrize("family", ["flux", "sdxl"])
def test_three_requests_copy_little_more_than_one(family, saved):
    requests, name = [request(seed=n, num_inference_steps=12) for n in range(3)], "transformer"
    with concurrent(saved(family)) as rank_worker:

        def copied_by(work):
            before = component(rank_worker, "unet" if family == "sdxl" else name).streamed_bytes
            work()
            return component(rank_worker, "unet" if family == "sdxl" else name).streamed_bytes - before

        one = copied_by(lambda: rank_worker.runner.run(requests[0]))
        assert one <= copied_by(lambda: together(rank_worker, requests)) <= 1.35 * one


@pytest.mark.parametrize("backend", CACHES)
def test_step_caches_do_not_cross(backend, saved, accelerator):
    requests = [request(seed=n, num_inference_steps=steps) for n, steps in enumerate((8, 6, 9))]
    with concurrent(saved("flux"), accelerator, cache=cache(backend)) as rank_worker:
        check_as_alone(rank_worker, requests, join_at=3)
        assert all(runner.cache.cached_passes for runner in rank_worker.lanes.runners)


def test_loras_do_not_cross_and_the_lanes_share_one_prompt_cache(saved, loras):
    entries, pictures = loras
    choices = [("a", 1.0), None, ("train", 0.5)]
    fields = {"model": {"loras": entries}, "cache": {"promptEmbeddings": True}}
    with concurrent(saved("flux"), **fields) as rank_worker:
        for order in (choices, choices[::-1]):
            before = rank_worker.report().prompt_cache_hits
            made = together(rank_worker, [request(lora=choice) for choice in order])
            assert max(map(difference, made, map(pictures.get, order))) <= 1e-4
        assert rank_worker.report().prompt_cache_hits - before == 3


def test_schedulers_and_settings_do_not_cross(saved):
    video = zoo.FAMILIES["wan21"].arguments
    with concurrent(saved("wan21")) as rank_worker:
        alone = check_as_alone(rank_worker, [request(video, settings={"flow_shift": n}) for n in (1, 5, 9)])
    assert difference(alone[0], alone[1]) > 0.01


def test_the_global_random_generators_do_not_cross(saved, accelerator):
    with concurrent(saved("flux"), accelerator) as rank_worker:
        draws, device = [[], [], []], rank_worker.runner.pipeline.device

        def draw(lane, _):
            of_torch = (float(torch.rand((), device=place)) for place in ("cpu", device))
            draws[lane].append((random.random(), np.random.random(), *of_torch))

        together(rank_worker, [request()] * 3, each_step=draw)
    assert draws[0] == draws[1] == draws[2]
    assert len(set(draws[0])) == PICTURE["num_inference_steps"]


def test_edits_that_cast_an_on_demand_vae_run_beside_generations(saved):
    model = {"dtype": "float16", "components": {"vae": {"dtype": "float16", "onDemand": True}}}
    edit = request(image=PHOTO, strength=0.7)
    with concurrent(saved("sdxl"), model=model) as rank_worker:
        check_as_alone(rank_worker, [request(), edit, request(image=PHOTO, strength=1.0, seed=2)])


@pytest.mark.parametrize(
    "fields",
    [
        {"offload": BOTH | {"pinMemory": False, "layerOptions": {"dit": {"residentLayers": 2}}}},
        {"quantization": "int8"},
        {"model": {"dtype": "bfloat16"}},
    ],
    ids=["resident and staged", "quantised", "cast"],
)
def test_the_lanes_share_their_weights_however_those_are_held(fields, saved, accelerator):
    with concurrent(saved("flux"), accelerator, **fields) as rank_worker:
        check_as_alone(rank_worker, unlike())
        first, second = (runner.pipeline.transformer for runner in rank_worker.lanes.runners[:2])
        assert first is not second
        assert list(map(id, first.parameters())) == list(map(id, second.parameters()))


def test_the_compilers_settings_hold_on_every_lane(saved):
    with concurrent(saved("flux")) as rank_worker, torch._dynamo.config.patch(recompile_limit=8):
        torch_compat.configure_compiler()
        limits = rank_worker.lanes.on_other_lanes(lambda _: torch._dynamo.config.recompile_limit)
        assert [limit.result() for limit in limits] == [sys.maxsize] * 2


@pytest.mark.parametrize("error", [RequestError(499, "cancelled"), RuntimeError("broken")], ids=repr)
def test_a_request_that_fails_leaves_the_others_whole(error, saved):
    def fail(lane, step):
        if (lane, step) == (1, 1):
            raise error

    with concurrent(saved("flux")) as rank_worker:
        alone = [rank_worker.runner.run_unchecked(each) for each in unlike()]
        first, failed, third = together(rank_worker, unlike(), each_step=fail)
        assert failed is error
        assert max(difference(first, alone[0]), difference(third, alone[2])) <= 1e-5
        check_as_alone(rank_worker, unlike())


@pytest.mark.parametrize("fits_alone", [True, False])
def test_a_request_that_runs_out_of_memory_beside_others_runs_again_alone(fits_alone, saved):
    with concurrent(saved("flux")) as rank_worker:
        alone, company = [rank_worker.runner.run_unchecked(each) for each in unlike()], []

        def run_out(lane, _):
            if lane == 1:
                company.append(len(rank_worker.lanes.offload.interleaver._active) - 1)
                if company[-1] or not fits_alone:
                    raise torch.OutOfMemoryError("full")

        first, second, third = together(rank_worker, unlike(), each_step=run_out)
        assert (company[0] > 0, any(company[1:]), rank_worker.report().reruns) == (True, False, 1)
        assert max(difference(first, alone[0]), difference(third, alone[2])) <= 1e-5
        assert difference(second, alone[1]) <= 1e-5 if fits_alone else "full" in str(second)


def test_a_budget_holds_with_every_lane_at_the_largest_request(saved):
    fields = {"serving": THREE | {"limits": {"maxPixels": 32 * 32}}, "fallbackPolicy": "Fail"}
    least = least_for(saved("flux"), **fields)
    assert least > least_for(saved("flux"), fallbackPolicy="Fail")
    with started(saved("flux"), **budgeted(least, **fields)) as rank_worker:
        check_as_alone(rank_worker, [request(seed=n, prompt="a photograph of " * 200) for n in range(3)])
        assert (rank_worker.report().reruns, rank_worker.report().budget.peak_bytes <= least) == (0, True)


async def test_a_worker_runs_requests_side_by_side_and_cancels_only_the_one_that_was_given_up(saved):
    reference, endless = load_plain(saved("flux")), PICTURE | {"num_inference_steps": 10_000}
    async with pod(saved("flux"), offload=BOTH, serving=THREE) as running:
        given_up = running.draw(endless)
        await running.until(running.steps)
        made = await asyncio.gather(*(running.draw(seed=seed) for seed in range(4)))
        assert not given_up.done()
        longer = running.draw(PICTURE | {"num_inference_steps": 20})
        await asyncio.sleep(0.05)
        given_up.cancel()
        assert difference(await longer, plain(reference, PICTURE | {"num_inference_steps": 20})) <= 1e-4
        await running.until(lambda: not running.supervisor._scheduler.running)
    assert max(difference(ours, plain(reference, seed=seed)) for seed, ours in enumerate(made)) <= 1e-4
