"""A step's guidance passes share each block's trip in stock pipelines, and no bit of an image changes."""

import asyncio
from functools import partial
from itertools import count

import diffusers
import numpy as np
import pytest

from diffusion_worker.acceleration.shared_passes import sharing
from diffusion_worker.acceleration.shared_passes.guess import Guess
from diffusion_worker.acceleration.shared_passes.separate import Separate
from diffusion_worker.rank.request_room import Loan, RequestRoom
from diffusion_worker.request_error import RequestError
from tests import input_pipelines, zoo
from tests import unusual_pipelines as unusual
from tests.worker.acceleration.test_caches import cache
from tests.worker.harness import (
    BOTH,
    arguments_of,
    difference,
    generate,
    load_plain,
    plain,
    started,
)
from tests.worker.pod import pod
from tests.worker.rank.test_budget import budgeted, least_for
from tests.worker.rank.test_concurrent_requests import concurrent, request, together
from tests.worker.rank.test_ranks import GATHER_DIT, HSDP, SPLIT, TWO

pytestmark = pytest.mark.slow
TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "rain", "max_sequence_length": 16}
GUIDANCE = {
    "flux": TRUE_CFG,
    "flux-kontext": TRUE_CFG | {"_auto_resize": False},
    "qwen-image": TRUE_CFG,
    "hunyuan-video": TRUE_CFG,
    "wan21": {"max_sequence_length": 16},
    "wan22": {"max_sequence_length": 16},
    "wan-i2v": {"max_sequence_length": 16},
    "modular-anima": {},
    "modular-qwen-image": {},
    "modular-wan22": {},
}


def guided(family="flux", steps=4, **changes):
    return arguments_of(family) | GUIDANCE.get(family, {}) | {"num_inference_steps": steps} | changes


def passes(rank_worker):
    report = rank_worker.report()
    return np.array([report.shared_passes, report.wasted_passes])


def separately(rank_worker, arguments, **options):
    rank_worker.runner.sharing.off = Separate.NO_ROOM
    try:
        return generate(rank_worker, arguments, **options)
    finally:
        rank_worker.runner.sharing.off = None


def check_same_bits(rank_worker, arguments, **options):
    """Returns how many passes were shared, and how many wasted."""
    before = passes(rank_worker)
    expected = separately(rank_worker, arguments, **options)
    assert difference(generate(rank_worker, arguments, **options), expected) == 0
    return tuple(passes(rank_worker) - before)


def streamed(rank_worker):
    return sum(part.streamed_bytes for part in rank_worker.report().components if part.role == "dit")


@pytest.fixture(scope="module")
def flux(saved, loras, accelerator):
    with started(saved("flux"), accelerator, offload=BOTH, model={"loras": loras[0]}) as rank_worker:
        yield rank_worker


@pytest.mark.parametrize("family", GUIDANCE)
@pytest.mark.sample("qwen-image", "wan22", "modular-anima")
def test_twelve_guided_steps_take_at_most_115_trips_each_and_give_the_same_bits(family, saved, accelerator):
    arguments = guided(family, 12)
    with started(saved(family), accelerator, offload=BOTH) as rank_worker:
        start, expected = streamed(rank_worker), separately(rank_worker, arguments)
        middle, before = streamed(rank_worker), passes(rank_worker)
        assert difference(generate(rank_worker, arguments), expected) == 0
        a_trip = (middle - start) / 24
        assert (streamed(rank_worker) - middle) / a_trip / 12 <= 1.15
        assert (*(passes(rank_worker) - before), rank_worker.report().separate_passes) == (11, 0, None)


OTHERS = {
    "chroma": (unusual.chroma, zoo.PICTURE),
    "flux2-klein": (unusual.flux2_klein, zoo.PICTURE | {"text_encoder_out_layers": [1, 2, 3]}),
    "lumina2": (unusual.lumina2, zoo.PICTURE),
    "wan-vace": (input_pipelines.wan_vace, zoo.VIDEO),
    "ltx2": (partial(input_pipelines.ltx2, diffusers.LTX2Pipeline), zoo.VIDEO),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", OTHERS)
def test_other_pipelines_share_every_step_after_the_first(family, saved):
    build, arguments = OTHERS[family]
    arguments = arguments | {"max_sequence_length": 16, "num_inference_steps": 4, "guidance_scale": 3.0}
    params = {name: value for name, value in arguments.items() if name.startswith(("max_", "text_"))}
    serving = {"warmup": {"params": params}}
    with started(saved(build), offload=BOTH, serving=serving) as rank_worker:
        shared, wasted = check_same_bits(rank_worker, arguments)
        assert (shared % 3, shared > 0, wasted) == (0, True, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "shared"), [("modular-ltx2", 15), ("modular-qwen-image21", 4)])
def test_a_guiders_further_passes_are_shared_and_those_that_fill_a_kv_cache_are_not(family, shared, saved):
    """LTX-2 makes four passes a step. Qwen-Image 2.1 writes to its arguments in the first step."""
    arguments = guided(family, 6, guidance_scale=3.0)
    with started(saved(family), offload=BOTH) as rank_worker:
        assert check_same_bits(rank_worker, arguments) == (shared, 0)
        assert (
            difference(generate(rank_worker, arguments), plain(load_plain(saved(family)), arguments)) <= 1e-4
        )


def test_a_request_with_one_pass_guesses_nothing(flux):
    assert check_same_bits(flux, zoo.PICTURE) == (0, 0)


def test_a_request_without_guidance_takes_no_snapshot(flux, monkeypatch):
    monkeypatch.setattr(sharing, "Snapshot", None)
    assert generate(flux).std() > 0


def test_both_passes_get_the_requests_loras(flux):
    assert check_same_bits(flux, guided(), lora=[("a", 0.7), ("train", 0.5)]) == (3, 0)


@pytest.mark.parametrize("calls", [3, 4])
def test_a_request_is_cancelled_at_either_pass_and_leaves_nothing_behind(calls, flux):
    made = count(1)

    def cancel():
        if next(made) == calls + 1:
            raise RequestError(499, "cancelled")

    flux.runner.on_step = cancel
    try:
        with pytest.raises(RequestError):
            generate(flux, guided(negative_prompt="snow"))
    finally:
        flux.runner.on_step = lambda: None
    assert check_same_bits(flux, guided()) == (3, 0)


def test_guidance_that_ends_partway_wastes_one_pass(saved):
    def end_guidance(pipeline, step, timestep, values):
        if step == 2:
            pipeline._guidance_scale = 1.0
        return values

    with started(saved("wan21"), offload=BOTH) as rank_worker:
        assert check_same_bits(rank_worker, guided("wan21", 8, callback_on_step_end=end_guidance)) == (2, 1)


def test_a_pass_of_half_the_batch_that_skips_blocks_is_foretold(saved):
    """Stable Diffusion 3 batches its guidance, and from its second step on makes a pass of half the size."""
    options = {"skip_guidance_layers": [1], "skip_layer_guidance_start": 0.0, "skip_layer_guidance_stop": 0.9}
    with started(saved("sd3"), offload=BOTH) as rank_worker:
        shared, wasted = check_same_bits(rank_worker, guided("sd3", 8, **options))
        assert (shared, wasted, rank_worker.report().separate_passes) == (5, 0, None)


def test_lanes_and_passes_share_together(saved, accelerator):
    requests = [request(guided(), 1), request(seed=2), request(guided(steps=3, negative_prompt="fog"), 3)]
    with concurrent(saved("flux"), accelerator) as rank_worker:
        alone = [separately(rank_worker, each.arguments, seed=each.seed) for each in requests]
        assert list(map(difference, together(rank_worker, requests), alone)) == [0, 0, 0]
        assert tuple(passes(rank_worker)) == (5, 0)


@pytest.mark.parametrize("family", ["flux", "wan22"])
@pytest.mark.parametrize("backend", ["first_block", "mag_cache"])
@pytest.mark.sample("first_block-flux", "mag_cache-wan22")
def test_a_step_cache_skips_the_same_passes(backend, family, saved, accelerator):
    arguments = guided(family, 8)
    with started(saved(family), accelerator, offload=BOTH, cache=cache(backend)) as rank_worker:
        runner = rank_worker.runner
        expected, skipped = separately(rank_worker, arguments), runner.cache.cached_passes
        before = passes(rank_worker)
        assert difference(generate(rank_worker, arguments), expected) == 0
        assert runner.cache.cached_passes == 2 * skipped > 0
        assert (passes(rank_worker) - before)[0] >= 5


def test_a_wrong_guess_leaves_a_step_cache_as_it_was(saved, monkeypatch):
    with started(saved("flux"), offload=BOTH, cache=cache("mag_cache")) as rank_worker:
        verdicts = count()
        monkeypatch.setattr(Guess, "stands_for", lambda *_: next(verdicts) % 2 == 0)
        assert check_same_bits(rank_worker, guided(steps=9)) == (4, 4)


def test_cache_dit_runs_its_passes_separately_and_says_so(saved):
    with started(saved("flux"), offload=BOTH, cache=cache("cache_dit"), fallbackPolicy="Fail") as rank_worker:
        generate(rank_worker, guided())
        assert (*passes(rank_worker), rank_worker.report().separate_passes) == (0, 0, Separate.CACHE)


@pytest.mark.parametrize("offload", [None, BOTH | {"layerOptions": {"dit": {"residentLayers": 100}}}])
def test_nothing_is_guessed_while_no_block_moves(offload, saved):
    with started(saved("flux"), offload=offload) as rank_worker:
        generate(rank_worker, guided())
        assert (*passes(rank_worker), rank_worker.report().separate_passes) == (0, 0, None)


@pytest.mark.exhaustive
def test_quantised_blocks_are_shared(saved):
    with started(saved("flux"), offload=BOTH, quantization="int8") as rank_worker:
        assert check_same_bits(rank_worker, guided()) == (3, 0)


@pytest.mark.exhaustive
def test_compressed_blocks_are_shared(saved):
    fields = {"offload": BOTH | {"compression": "lossless"}, "model": {"dtype": "bfloat16"}}
    with started(saved("flux"), **fields) as rank_worker:
        assert rank_worker.runner.offload.compressed_bytes("transformer")[0]
        assert check_same_bits(rank_worker, guided()) == (3, 0)


def test_passes_share_while_blocks_are_evicted(saved):
    with started(saved("flux"), **budgeted(2**28, offload={"mode": "auto"})) as rank_worker:
        expected = generate(rank_worker, guided())
        assert tuple(passes(rank_worker)) == (0, 0)
        rank_worker.runner.offload.pool.evict(2**28)
        assert difference(generate(rank_worker, guided()), expected) <= 1e-5
        assert tuple(passes(rank_worker)) == (3, 0)


@pytest.mark.exhaustive
def test_compiled_blocks_need_no_further_graph(saved, accelerator):
    with started(saved("flux"), accelerator, offload=BOTH, compile=True) as rank_worker:
        separately(rank_worker, guided())
        graphs = rank_worker.report().compilations
        assert check_same_bits(rank_worker, guided()) == (3, 0)
        assert rank_worker.report().compilations == graphs


def test_a_budget_counts_the_second_pass_or_does_without_it(saved):
    fields = {"fallbackPolicy": "Fail", "offload": BOTH | {"layerOptions": {"dit": {"residentLayers": 1}}}}
    least, arguments = least_for(saved("flux"), **fields), guided(max_sequence_length=512)
    with started(saved("flux"), **budgeted(least, **fields)) as rank_worker:
        expected, tight = generate(rank_worker, guided()), rank_worker.report()
    assert (tight.shared_passes, tight.separate_passes) == (0, Separate.NO_ROOM)
    with started(
        saved("flux"), **budgeted(least + tight.budget.activation_bytes // 2, **fields)
    ) as rank_worker:
        assert difference(generate(rank_worker, guided()), expected) == 0
        generate(rank_worker, arguments)
        report = rank_worker.report()
    assert report.budget.activation_bytes > tight.budget.activation_bytes
    assert (report.shared_passes, report.reruns, report.separate_passes) == (6, 0, None)
    assert report.budget.peak_bytes <= report.budget.budget_bytes


RANKS = {
    "allgather": ({"parallel": TWO, "offload": GATHER_DIT}, None),
    "hsdp": ({"parallel": HSDP | TWO}, Separate.UNMEASURED),
    "hsdp, measured": (budgeted(2**26, parallel=HSDP | TWO), None),
    "tensor parallel": ({"parallel": SPLIT, "offload": BOTH}, Separate.UNMEASURED),
    "tensor parallel, measured": (
        budgeted(2**26, parallel=SPLIT, offload=BOTH | {"layerOptions": {"dit": {"residentLayers": 1}}}),
        None,
    ),
}


@pytest.mark.parametrize("layout", RANKS)
@pytest.mark.sample("allgather")
async def test_real_ranks_share_or_say_why_not(layout, saved):
    (fields, reason), reference = RANKS[layout], load_plain(saved("flux"))
    requests = [guided(steps=6), guided(steps=3, negative_prompt="fog"), zoo.PICTURE]
    async with pod(saved("flux"), **fields) as running:
        drawn = await asyncio.gather(*(running.draw(each, seed) for seed, each in enumerate(requests)))
        report = running.report
    for seed, (pixels, arguments) in enumerate(zip(drawn, requests, strict=True)):
        assert difference(pixels, plain(reference, arguments, seed)) <= 1e-4
    shared = 0 if reason else 7 * fields["parallel"].get("tensorParallelSize", 1)
    assert (report.shared_passes, report.wasted_passes, report.separate_passes) == (shared, 0, reason)


def _every_request_borrows_all(index):
    RequestRoom.loans_for = lambda room, size: [Loan(room.evictable)]


@pytest.mark.exhaustive
async def test_split_ranks_share_no_passes_that_their_trial_did_not_measure(saved):
    """The trial had every block resident. These ranks could not recover if a second pass found no room."""
    fields = budgeted(2**28, parallel=SPLIT, offload={"mode": "auto"})
    async with pod(saved("flux"), prepare=_every_request_borrows_all, **fields) as running:
        await running.draw(guided())
        assert running.report.evicted_blocks > 0 == running.report.shared_passes
