"""Caches skip work, and offload changes nothing about what they give."""

import asyncio
import copy
from functools import partial
from itertools import product

import pytest
import torch
from diffusers import FirstBlockCacheConfig, MagCacheConfig

from diffusion_api import rules
from diffusion_api.reasons import Failure
from diffusion_worker.acceleration import step_cache_backends
from diffusion_worker.pipelines.prompts import prompt_cache
from diffusion_worker.request_error import RequestError
from tests import zoo
from tests.worker.acceleration.caches import CACHES, cache
from tests.worker.harness import (
    BOTH,
    PHOTO,
    component,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    started,
)
from tests.worker.pod import pod
from tests.zoo import PICTURE

pytestmark = pytest.mark.slow
STEPS = {"num_inference_steps": 8}


def test_a_pipelines_copy_of_its_scheduler_steps_only_itself(saved):
    """LTX-2 and others make such a copy, for the sound."""
    with started(saved("flux"), cache=cache("first_block")) as rank_worker:
        original = rank_worker.runner.pipeline.scheduler
        (copied := copy.deepcopy(original)).set_timesteps(4, mu=1.0)
        copied.step(torch.ones(1), copied.timesteps[0], torch.ones(1))
        assert (copied.step_index, original.step_index) == (1, None)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *product(["flux", "wan22"], CACHES),
        ("pixart-sigma", "first_block"),
        ("sd3", "mag_cache"),
        ("sd3", "cache_dit"),
    ],
)
@pytest.mark.sample("flux-mag_cache", "flux-first_block", "flux-cache_dit")
def test_offload_changes_nothing_and_no_request_sees_another(family, backend, saved, accelerator):
    arguments = zoo.FAMILIES[family].arguments | STEPS
    with started(saved(family), accelerator, cache=cache(backend)) as rank_worker:
        expected, skipped = generate(rank_worker, arguments), rank_worker.report().cached_passes
        assert (reasons(rank_worker), skipped > 0) == ([], True)
    with started(saved(family), accelerator, cache=cache(backend), offload=BOTH) as rank_worker:
        generate(
            rank_worker, arguments | {"width": 16, "num_inference_steps": 5, "guidance_scale": 1.0}, seed=1
        )
        steps = iter(range(5))

        def cancel_part_way():
            if next(steps, None) is None:
                raise RequestError(499, "cancelled")

        rank_worker.runner.on_step = cancel_part_way
        with pytest.raises(RequestError):
            generate(rank_worker, arguments, seed=2)
        rank_worker.runner.on_step = lambda: None
        before = rank_worker.report().cached_passes
        assert difference(generate(rank_worker, arguments), expected) <= 1e-4
        assert rank_worker.report().cached_passes - before == skipped


@pytest.mark.parametrize(
    ("backend", "config"),
    [
        ("first_block", FirstBlockCacheConfig(threshold=2)),
        ("mag_cache", MagCacheConfig(0.5, 2, num_inference_steps=8, mag_ratios=[1, 0.99, 0.98])),
    ],
)
def test_the_picture_is_that_of_plain_diffusers_with_the_same_cache(backend, config, saved):
    reference, arguments = (
        load_plain(saved("flux")),
        PICTURE | STEPS | {"true_cfg_scale": 2.0, "negative_prompt": "a"},
    )
    uncached = plain(reference, arguments)
    reference.transformer.enable_cache(config)
    with started(saved("flux"), cache=cache(backend), offload=BOTH) as rank_worker:
        ours = generate(rank_worker, arguments)
        assert difference(ours, plain(reference, arguments)) <= 1e-4 < difference(ours, uncached)
        before = rank_worker.report().cached_passes
        generate(rank_worker, PICTURE | STEPS | {"image": PHOTO, "strength": 0.8})
        assert rank_worker.report().cached_passes > before


@pytest.mark.parametrize("backend", CACHES)
def test_a_skipped_block_is_not_copied(backend, saved):
    with started(saved("flux"), cache=cache(backend), offload=BOTH) as rank_worker:
        sent, copier = [], rank_worker.runner.offload.pool.copier
        copier.send = lambda copies, events, send=copier.send: (sent.append(copies), send(copies, events))
        generate(rank_worker, PICTURE | {"num_inference_steps": 20})
        whole, encoders = 20 - rank_worker.report().cached_passes, 2 * zoo.LAYERS
        assert whole < 12
        # Each whole pass may end with the ring full of blocks that the next pass skips.
        assert len(sent) <= encoders + whole * component(rank_worker, "transformer").blocks + 2 * 3


@pytest.mark.parametrize(
    ("family", "backend", "words"),
    [
        ("sdxl", "first_block", "no list of blocks"),
        ("sdxl", "cache_dit", "no adapter"),
        ("sd3", "first_block", "the warm-up failed"),
        ("wan21", "mag_cache", "cache.options.magRatios"),
    ],
)
def test_a_cache_that_cannot_work_is_named_and_left_out(family, backend, words, saved):
    arguments = zoo.FAMILIES[family].arguments
    with started(saved(family), cache={"backend": backend}, offload=BOTH) as rank_worker:
        (finding,) = rank_worker.report().fallback_reasons
        assert (finding.reason, words in finding.message) == ("CacheUnsupported", True)
        assert (
            difference(generate(rank_worker, arguments), plain(load_plain(saved(family)), arguments)) <= 1e-4
        )


@pytest.mark.parametrize(("fault", "words"), [("idle", "skips no block"), ("wrong", "a wrong output")])
def test_a_cache_that_does_nothing_or_does_harm_is_found_out_while_starting(fault, words, saved, monkeypatch):
    from diffusers.hooks.first_block_cache import FBCBlockHook

    def forgetful(self, module, *args, _plain=FBCBlockHook.new_forward, **kwargs):
        output, state = _plain(self, module, *args, **kwargs), self.state_manager.get_state()
        if self.is_tail:
            state.tail_block_residuals = tuple(map(torch.zeros_like, state.tail_block_residuals))
        return output

    if fault == "idle":
        monkeypatch.setattr(step_cache_backends, "_ALWAYS", -1)
    else:
        monkeypatch.setattr(FBCBlockHook, "new_forward", forgetful)
    with started(saved("flux"), cache=cache("first_block"), offload=BOTH) as rank_worker:
        (finding,) = rank_worker.report().fallback_reasons
        assert words in finding.message
        assert (
            difference(
                generate(rank_worker, PICTURE | STEPS), plain(load_plain(saved("flux")), PICTURE | STEPS)
            )
            <= 1e-4
        )
    with (
        pytest.raises(Failure, match=r"^CacheUnsupported"),
        started(saved("flux"), cache=cache("first_block"), fallbackPolicy="Fail"),
    ):
        pass


@pytest.mark.parametrize("family", ["flux", "wan21", "z-image"])
@pytest.mark.sample("flux")
def test_a_repeated_prompt_runs_no_encoder(family, saved):
    arguments, reference = zoo.FAMILIES[family].arguments, load_plain(saved(family))
    with started(saved(family), cache={"promptEmbeddings": True}, offload=BOTH) as rank_worker:
        for prompt, hit in (("a", False), ("b", False), ("a", True), ("a", True)):
            given, calls, before = arguments | {"prompt": prompt}, [], rank_worker.report().prompt_cache_hits
            with rank_worker.runner.pipeline.text_encoder.register_forward_hook(
                lambda *_, c=calls: c.append(1)
            ):
                assert difference(generate(rank_worker, given), plain(reference, given)) <= 1e-4
            assert (not calls, rank_worker.report().prompt_cache_hits - before) == (hit, hit)


def test_the_prompt_cache_is_bounded_and_keeps_adapters_apart(monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_BYTES", 12_000)
    kept, calls = prompt_cache.PromptCache(prompt_cache.Embeddings(), []), []
    encode = kept.around(object, {}, lambda text: (calls.append(text), torch.zeros(1000))[1])
    for text in "abacab":
        assert not encode(text).add_(1).gt(1).any()
    kept.context = ("adapter", 1.0)
    encode("b")
    assert "".join(calls) == "abcbb"


def test_a_pipeline_without_prompts_cannot_cache_them(saved):
    with started(saved("dit"), cache={"promptEmbeddings": True}) as rank_worker:
        assert reasons(rank_worker) == [("CacheUnsupported", None)]


@pytest.mark.parametrize("parallel", [{"dataParallelSize": 2}, {"tensorParallelSize": 2}], ids=str)
async def test_each_replica_caches_for_itself(parallel, saved):
    """Left alone, cache-dit would wait for the idle rank's opinion."""
    with started(saved("flux"), cache=cache("cache_dit")) as rank_worker:
        expected = generate(rank_worker, PICTURE | STEPS)
    async with pod(saved("flux"), cache=cache("cache_dit"), offload=BOTH, parallel=parallel) as running:
        assert difference(await running.draw(PICTURE | STEPS), expected) <= 1e-4
        assert running.report.cached_passes > 0


@pytest.mark.parametrize(
    ("caching", "role", "rule"),
    [
        ({"backend": "first_block", "options": {"threshold": 0.1}}, "dit", "AllGatherCacheConflict"),
        ({"promptEmbeddings": True}, "text_encoder", "AllGatherPromptCacheConflict"),
    ],
)
async def test_without_the_conflict_rules_ranks_would_need_different_blocks(
    caching, role, rule, saved, monkeypatch, tmp_path
):
    """Both ranks get as many steps. Only one has seen the prompt, and their steps differ in length."""
    fields = {
        "cache": caching,
        "parallel": {"dataParallelSize": 2},
        "offload": BOTH | {"layerOptions": {role: {"weightTransfer": "allgather"}}},
    }
    with pytest.raises(Failure, match=f"^{rule}"):
        async with pod(saved("flux"), **fields):
            pass
    monkeypatch.setattr(rules, "RULES", ())
    async with pod(saved("flux"), prepare=partial(log_needs, tmp_path), **fields) as running:
        await running.draw()
        for rank in "01":
            (tmp_path / rank).write_text("")
        fine, coarse = ({"sigmas": [1 - n * size for n in range(4)]} for size in (1e-6, 0.25))
        await asyncio.gather(running.draw(PICTURE | fine), running.draw(PICTURE | coarse))
    first, second = ((tmp_path / rank).read_text().split() for rank in "01")
    assert len(first) < len(second)


def log_needs(folder, index):
    from diffusion_worker.offload.backends.coordinator import CollectiveCoordinator

    def take(self, block, _plain=CollectiveCoordinator._take):
        with (folder / str(index)).open("a") as log:
            print(block, file=log)
        return _plain(self, block)

    CollectiveCoordinator._take = take
