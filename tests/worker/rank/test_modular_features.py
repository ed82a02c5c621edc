"""The worker's features act on modular pipelines, and the output stays that of plain diffusers.

Ranks, lanes, shared passes and `plan` have modular families in their own tests.
"""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import cache as memo
from functools import partial

import pytest
import torch
from diffusers import FirstBlockCacheConfig, LayerSkipConfig, SkipLayerGuidance

from benchmarks.pool_rank import PoolRank
from diffusion_api.spec import Serving
from diffusion_worker.offload.block_discovery import find_blocks
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.rank.fitting.largest_request import run_largest_request
from diffusion_worker.rank.request_room import Loan, RequestRoom
from tests import modular_zoo, original_dits, single_files
from tests.support import levels_apart
from tests.worker.acceleration.caches import CACHES, cache
from tests.worker.harness import (
    BOTH,
    TOLERANCE,
    arguments_of,
    component,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    started,
)
from tests.worker.in_process import Served, noise, png
from tests.worker.rank.auto import LIMITED, MIB, auto
from tests.worker.rank.concurrency import request
from tests.worker.rank.test_several_models import send_to_disk
from tests.worker.rank.test_zoo import check_strategy
from tests.worker.strategies import STRATEGIES
from tests.worker.weights.replacements import checked, replacing, saved_as
from tests.worker.weights.stores import STORE

pytestmark = pytest.mark.slow
ANIMA, FLUX3, H3 = "modular-anima", "modular-flux3", "modular-minimax-h3"
TINY = {"defaults": {"size": "32x32"}} | LIMITED


@pytest.fixture(scope="module")
def expected(saved):
    return memo(lambda family: plain(load_plain(saved(family)), arguments_of(family)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("family", [ANIMA, "modular-wan22"])
@pytest.mark.sample("modular-anima-module", "modular-anima-resident")
def test_every_strategy_moves_the_weights(family, strategy, saved, expected, accelerator):
    check_strategy(saved(family), arguments_of(family), expected(family), accelerator, strategy)


def test_a_second_start_maps_the_host_store(saved, claims, expected):
    for outcome in ("built", "reused"):
        with started(saved(ANIMA), claims=claims, offload=BOTH, hostStore=STORE) as rank_worker:
            assert difference(generate(rank_worker, arguments_of(ANIMA)), expected(ANIMA)) <= TOLERANCE
            assert (component(rank_worker, "transformer").store, reasons(rank_worker)) == (outcome, [])


@pytest.mark.parametrize("family", [ANIMA, FLUX3, H3])
@pytest.mark.sample(ANIMA)
def test_auto_keeps_its_measurements_and_lends_resident_blocks(
    family, saved, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(RequestRoom, "loans_for", lambda room, size: [Loan(room.evictable)])
    fields = auto(256 * MIB) | {"serving": TINY}
    for measurements in ("measured", "reused"):
        with started(saved(family), cache_folder=tmp_path, **fields) as rank_worker:
            assert difference(generate(rank_worker, arguments_of(family)), expected(family)) <= TOLERANCE
            report = rank_worker.report()
        assert (report.measurements, report.evicted_blocks > 0, report.reruns) == (measurements, True, 0)
        assert report.budget.peak_bytes <= report.budget.budget_bytes


@pytest.mark.exhaustive
@pytest.mark.parametrize(("on_demand", "placement"), [(False, "streamed"), (True, "turns")])
def test_a_prompt_upsampler_is_offloaded(on_demand, placement, saved, expected):
    model = {"components": {"prompt_upsampler": {"onDemand": on_demand}}}
    with started(saved(FLUX3), offload=BOTH, model=model) as rank_worker:
        assert difference(generate(rank_worker, arguments_of(FLUX3)), expected(FLUX3)) <= TOLERANCE
        part = component(rank_worker, "prompt_upsampler")
    assert (part.placement, part.streamed_bytes > 0) == (placement, True)


@pytest.mark.exhaustive
def test_a_trial_does_not_wait_for_the_dit_of_another_workflow(saved):
    with started(saved(H3), offload=BOTH) as rank_worker:
        runner, calls = rank_worker.runner, []
        runner.on_step = lambda: calls.append(None)
        serving = Serving.model_validate(TINY)
        run_largest_request(runner, rank_worker.capabilities, serving, frozenset({"max_frames"}))
        assert len(runner.dits) == 2
        assert 0 < len(calls) <= 2 * len(rank_worker.capabilities.tasks)


def _wide_anima():
    """Its DiT's blocks are large enough to shrink."""
    parts = modular_zoo.FAMILIES[ANIMA].build()
    dit = parts["transformer"]
    return parts | {"transformer": type(dit).from_config(dit.config, num_attention_heads=8)}


def test_compressed_blocks_give_diffusers_bits(saved):
    folder = saved(replace(modular_zoo.FAMILIES[ANIMA], build=_wide_anima))
    theirs = load_plain(folder, dtype=torch.bfloat16)
    fields = {"model": {"dtype": "bfloat16", "components": {"vae": {"dtype": "bfloat16"}}}}
    with started(folder, offload=BOTH | {"compression": "lossless"}, **fields) as rank_worker:
        whole, compressed = rank_worker.runner.offload.compressed_bytes("transformer")
        assert 0 < compressed < whole
        assert difference(generate(rank_worker), plain(theirs)) == 0


@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.parametrize("family", [ANIMA, FLUX3, H3])
@pytest.mark.sample("modular-anima-int8")
def test_a_quantised_dit_gives_torchaos_output(family, method, saved):
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

    theirs, config = (
        load_plain(saved(family)),
        Int8WeightOnlyConfig if method == "int8" else Float8WeightOnlyConfig,
    )
    whole = sum(weight.nbytes for weight in theirs.transformer.parameters())
    for path in find_blocks(theirs.transformer):
        quantize_(theirs.transformer.get_submodule(path), config(version=2, set_inductor_config=False))
    with started(saved(family), offload=BOTH, quantization=method) as rank_worker:
        assert component(rank_worker, "transformer").weight_bytes < 0.7 * whole
        ours = generate(rank_worker, arguments_of(family))
    assert difference(ours, plain(theirs, arguments_of(family))) <= TOLERANCE


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [ANIMA, FLUX3, H3])
def test_blocks_compile(family, saved, expected, monkeypatch):
    """The graphs run as traced, since generating their C++ takes minutes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    try:
        with started(saved(family), offload=BOTH, compile=True) as rank_worker:
            assert difference(generate(rank_worker, arguments_of(family)), expected(family)) <= TOLERANCE
            assert (rank_worker.report().compilations > 0, reasons(rank_worker)) == (True, [])
    finally:
        torch.compiler.reset()


@pytest.mark.exhaustive
def test_a_step_cache_gives_the_video_of_diffusers_with_the_same_cache(saved):
    family = "modular-ltx-video"  # Its blocks set the cache contexts that plain diffusers needs.
    theirs, arguments = load_plain(saved(family)), arguments_of(family) | {"num_inference_steps": 6}
    uncached = plain(theirs, arguments)
    theirs.transformer.enable_cache(FirstBlockCacheConfig(**CACHES["first_block"]))
    with started(saved(family), offload=BOTH, cache=cache("first_block")) as rank_worker:
        ours = generate(rank_worker, arguments)
        assert rank_worker.report().cached_passes > 0
    assert difference(ours, plain(theirs, arguments)) <= TOLERANCE < difference(ours, uncached)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        (H3, "first_block"),
        ("modular-cosmos3", "first_block"),
        ("modular-echo", "cache_dit"),
        (FLUX3, "cache_dit"),
    ],
)
@pytest.mark.sample(f"{FLUX3}-cache_dit")
def test_a_step_cache_that_cannot_work_is_left_out(family, backend, saved, expected):
    with started(saved(family), offload=BOTH, cache=cache(backend)) as rank_worker:
        assert {reason for reason, _ in reasons(rank_worker)} == {"CacheUnsupported"}
        assert difference(generate(rank_worker, arguments_of(family)), expected(family)) <= TOLERANCE


@pytest.mark.parametrize(
    "family", ["modular-qwen-image", "modular-wan22-vace", "modular-krea2", "modular-helios"]
)
@pytest.mark.sample("modular-qwen-image")
def test_blocks_that_read_the_dits_signature_pass_every_input_under_cache_dit(family, saved, expected):
    """These requests have fewer steps than cache-dit computes in full."""
    with started(saved(family), offload=BOTH, cache={"backend": "cache_dit"}) as rank_worker:
        assert reasons(rank_worker) == []
        assert difference(generate(rank_worker, arguments_of(family)), expected(family)) <= TOLERANCE


def with_skip_layer_guidance(folder, tmp_path, **skipped):
    """A copy of the folder with a guider whose third pass hooks a block, and plain diffusers' pipeline."""
    layers = LayerSkipConfig([1], "transformer_blocks", **skipped)
    guider, theirs = SkipLayerGuidance(3.0, 2.0, 0.3, 0.9, skip_layer_config=layers), load_plain(folder)
    theirs.update_components(guider=guider)
    guider.save_pretrained((folder := shutil.copytree(folder, tmp_path / "model")) / "guider")
    index = json.loads((path := folder / "modular_model_index.json").read_text())
    path.write_text(json.dumps(index | {"guider": ["diffusers", "SkipLayerGuidance"]}))
    return folder, theirs


@pytest.mark.parametrize("feature", ["step cache", "compile"])
@pytest.mark.exhaustive
def test_a_guider_that_hooks_blocks_gives_diffusers_video(feature, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    family, compiles = "modular-ltx-video", feature == "compile"
    folder, theirs = with_skip_layer_guidance(saved(family), tmp_path, skip_attention=not compiles)
    arguments = arguments_of(family) | {"num_inference_steps": 8}
    fields = {"compile": True} if compiles else {"cache": cache("first_block")}
    with started(folder, offload=BOTH, **fields) as rank_worker:
        ours = generate(rank_worker, arguments)
        assert reasons(rank_worker) == ([] if compiles else [("CacheUnsupported", None)])
    torch.compiler.reset()
    assert difference(ours, plain(theirs, arguments)) <= TOLERANCE
    assert difference(ours, plain(load_plain(saved(family)), arguments)) > 10 * TOLERANCE


def _changed(dit):
    with torch.no_grad():
        for weight in dit.parameters():
            weight.mul_(1.2)
    return dit


@pytest.mark.parametrize("form", ["folder", "file"])
@pytest.mark.parametrize("family", [ANIMA, FLUX3, H3, "modular-krea2"])
@pytest.mark.sample(f"{ANIMA}-file")
def test_a_dit_is_replaced_by_a_folder_or_by_a_file_in_its_original_layout(
    family, form, saved, expected, tmp_path
):
    base, theirs = shutil.copytree(saved(family), tmp_path / "base"), load_plain(saved(family))
    for path in base.glob("transformer/*.safetensors"):
        path.unlink()
    _changed(theirs.transformer).save_pretrained(source := tmp_path / "tuned")
    if form == "file":
        tensors = single_files.prefixed(single_files.COMFY, original_dits.original(theirs.transformer))
        source = saved_as(tensors, tmp_path / "tuned.safetensors")
    fields = {"model": replacing(transformer=source), "offload": BOTH}
    assert checked(base, **fields).fallback_reasons == []
    with started(base, **fields) as rank_worker:
        ours = generate(rank_worker, arguments_of(family))
        assert component(rank_worker, "transformer").backing == "checkpoint_mmap"
    assert (
        difference(ours, plain(theirs, arguments_of(family)))
        <= TOLERANCE
        < difference(ours, expected(family))
    )


def test_a_pool_switches_between_modular_and_standard_members_and_wakes_them(saved, expected):
    families = [ANIMA, "flux"]
    with ExitStack() as undo:
        rank = PoolRank(Emulated(capacity=64 * MIB), undo)
        for family in families:
            assert rank.load(family, saved(family), serving=TINY).error is None
        for family in families * 2:
            send_to_disk(rank, family)
            pixels = rank.run(family, request(arguments_of(family)))
            assert levels_apart(pixels.astype(int), expected(family)) <= 1
            assert rank.tiers[family] == "device"


@pytest.mark.exhaustive
def test_references_that_do_not_fit_get_a_400_and_the_worker_goes_on(saved, expected):
    name, serving = "modular-flux2-klein", {"serving": {"defaults": {"size": "64x64"}}}
    with started(saved(name), **auto(256 * MIB) | serving) as rank_worker:
        fields = auto(1.5 * rank_worker.report().budget.peak_bytes) | serving
    with started(saved(name), **fields) as rank_worker:
        references = [png(noise(seed, (512, 512))) for seed in range(4)]
        refusal = Served(saved(name), rank_worker, fields).refusal({"image": references}, size="64x64")
        assert "send fewer or smaller files" in refusal
        assert difference(generate(rank_worker, arguments_of(name)), expected(name)) <= TOLERANCE
