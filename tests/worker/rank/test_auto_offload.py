"""offload.mode: auto takes the fastest placement that fits the device, and says why."""

import re
from dataclasses import replace
from unittest import mock

import pytest

from diffusion_api import config
from diffusion_api.reasons import Failure
from diffusion_worker.pipelines import building
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.planner import preflight, strategy
from diffusion_worker.planner.auto import candidates
from diffusion_worker.platforms.registry import platform_class
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.model_files import ModelFiles
from tests import modular_zoo, zoo
from tests.support import TOY
from tests.worker.harness import (
    arguments_of,
    component,
    config_for,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    spec_for,
    started,
)
from tests.worker.pod import pod
from tests.worker.rank.auto import LIMITED, MIB, REQUEST, SMALL, auto, heavy_flux
from tests.worker.rank.concurrency import together

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def heavy(saved):
    folder = saved(heavy_flux)
    sizes = {path.parent.name: path.stat().st_size for path in folder.glob("*/*.safetensors")}
    return folder, sizes["transformer"], sum(sizes.values())


def _with_a_deep_vae():
    """Most of its weights are in the encoder, which a request without images does not run."""
    parts = H3.build()
    sizes = {"decoder_num_layers": 5, "block_out_channels": (128,) * 4, "layers_per_block": 10}
    return parts | {"vae": type(parts["vae"]).from_config(parts["vae"].config, **sizes)}


H3 = modular_zoo.FAMILIES["modular-minimax-h3"]
deep_vae_h3 = replace(H3, title="MiniMax-H3 with a deep VAE", build=_with_a_deep_vae)


def placements(rank_worker):
    return [component(rank_worker, name).placement for name in ("text_encoder_2", "transformer")]


@pytest.fixture(scope="module")
def needs(heavy):
    """Each placement, with its device and its sentence. Each device is just too small for the one before."""
    found, size, expected = {}, 64 * MIB, plain(load_plain(heavy[0]), REQUEST)
    for _ in range(4):
        with started(heavy[0], **auto(size, serving=LIMITED), fallbackPolicy="Fail") as rank_worker:
            report = rank_worker.report()
            assert difference(generate(rank_worker, REQUEST), expected) <= 1e-4
            assert reasons(rank_worker) == []
            held = sum(c.non_block_bytes + c.resident_bytes for c in report.components) + report.ring_bytes
            found[tuple(placements(rank_worker))] = size, report.choice
        size = held + report.budget.activation_bytes - 1
    return found


def test_ever_smaller_devices_get_ever_slower_placements_and_the_same_image(needs):
    assert list(needs) == [
        ("device", "device"),
        ("streamed", "device"),
        ("turns", "turns"),
        ("streamed", "streamed"),
    ]


def test_the_choice_is_one_sentence_with_the_numbers(needs):
    size = r"[\d.]+ MiB"
    assert re.fullmatch(
        rf"Chose no offload: it takes {size} at the largest request, and the device has 64.0 MiB\.",
        needs["device", "device"][1],
    )
    assert re.fullmatch(
        rf"Chose streaming with [1-9]\d* of 28 blocks resident: it takes {size} at the largest request, "
        rf"the device has {size}, and module mode leaves too little room for requests\.",
        needs["streamed", "streamed"][1],
    )


def test_a_budget_caps_it_and_placements_whose_weights_do_not_fit_are_never_loaded(heavy):
    folder, dit, _ = heavy
    with (
        mock.patch.object(building, "build_pipeline", wraps=building.build_pipeline) as build,
        started(folder, **auto(64 * MIB, memoryBudget=dit - 1)) as rank_worker,
    ):
        generate(rank_worker, REQUEST)
        report = rank_worker.report()
        assert (build.call_count, placements(rank_worker)) == (1, ["streamed", "streamed"])
        assert (report.budget.peak_bytes < dit, "memoryBudget allows" in report.choice) == (True, True)


@pytest.mark.parametrize("nearly_fits", [False, True])
def test_without_a_budget_an_image_of_twice_the_default_size_is_served(nearly_fits, heavy, needs):
    folder, dit, _ = heavy
    size = needs["streamed", "device"][0] + 2**12 if nearly_fits else dit
    larger, fields = REQUEST | {"width": 64}, auto(size)
    with started(folder, **fields) as rank_worker:
        assert difference(generate(rank_worker, larger), plain(load_plain(folder), larger)) <= 1e-4
        resolved = config_for(folder, **fields)
        assert resolved.serving_within(dict(rank_worker.report().budget)) == resolved.serving


def test_a_budget_above_the_device_is_no_fallback(heavy):
    with started(heavy[0], **auto(64 * MIB, memoryBudget="1Gi")) as rank_worker:
        assert (reasons(rank_worker), "the device has 64.0 MiB" in rank_worker.report().choice) == ([], True)


def test_components_limits_what_may_move(heavy):
    folder, _, whole = heavy
    with started(folder, **auto(whole, {"components": ["dit"]})) as rank_worker:
        assert placements(rank_worker) == ["device", "streamed"]


def test_it_chooses_only_what_the_rules_allow_beside_concurrent_requests(heavy):
    with started(heavy[0], **auto(64 * MIB, serving={"maxConcurrentRequests": 2})) as rank_worker:
        assert "the DiT alone with 28 of 28 blocks resident" in rank_worker.report().choice
        assert (placements(rank_worker), reasons(rank_worker)) == (["device", "streamed"], [])
    with started(heavy[0], **auto(heavy[1], serving={"maxConcurrentRequests": 2})) as rank_worker:
        assert placements(rank_worker) == ["streamed", "streamed"]


def heavy_vae():
    pipeline = zoo.pixart_sigma()
    pipeline.vae = zoo.vae(stages=4, sample_size=128)
    return pipeline


def test_vae_tiling_comes_last_and_fallback_policy_fail_prevents_it(saved):
    def fields(size):
        return auto(size, serving={"defaults": {"size": "256x256"}, "warmup": {}})

    with started(saved(heavy_vae), **fields(1024 * MIB), model={"vaeTiling": True}) as rank_worker:
        size = int(1.2 * rank_worker.report().budget.peak_bytes)
    with (
        pytest.raises(Failure, match=r"^DeviceTooSmall: The device has "),
        started(saved(heavy_vae), **fields(size), fallbackPolicy="Fail"),
    ):
        pass
    with started(saved(heavy_vae), **fields(size)) as rank_worker:
        assert "VAE tiling, which changes" in rank_worker.report().choice
        assert reasons(rank_worker) == [("VaeTiled", None)]


@pytest.mark.parametrize(
    ("large", "offload", "placement"),
    [(1, None, "streamed"), (2**30, None, "device"), (1, {"components": ["dit"]}, "device")],
)
def test_only_a_large_vae_may_be_streamed_and_only_if_the_spec_leaves_the_components_open(
    saved, monkeypatch, large, offload, placement
):
    monkeypatch.setattr(strategy, "LARGE_VAE_BYTES", large)
    folder = saved("modular-minimax-h3")
    resolved = config_for(folder, **auto(None, offload, {"warmup": {}}))
    last = candidates(
        inspect_pipeline(ModelFiles(folder), resolved.model), resolved, platform_class("emulated")
    )[-1]
    assert {each.name: each.mode for each in last.placements}["vae"] == placement


@pytest.mark.exhaustive
@pytest.mark.parametrize("lanes", [1, 2])
def test_a_large_vae_is_streamed_where_nothing_else_fits_and_gives_the_same_video(saved, monkeypatch, lanes):
    folder, arguments = saved(deep_vae_h3), arguments_of("modular-minimax-h3")
    vae_bytes = sum(path.stat().st_size for path in folder.glob("vae/*.safetensors"))
    serving = {
        "defaults": {"size": "32x32", "steps": 2},
        "warmup": {},
        "maxConcurrentRequests": lanes,
    }
    fields = auto(vae_bytes, serving=serving) | {"model": {"workflows": ["t2va"]}}
    monkeypatch.setattr(strategy, "LARGE_VAE_BYTES", vae_bytes // 2)
    with started(folder, **fields) as rank_worker:
        assert rank_worker.report().choice.startswith("Chose streaming (the VAE too)")
        assert (component(rank_worker, "vae").placement, reasons(rank_worker)) == ("streamed", [])
        videos = together(rank_worker, [RequestParams("generate", arguments, 7)] * lanes)
    expected = plain(load_plain(folder), arguments)
    assert max(difference(video, expected) for video in videos) <= 1e-4


def test_a_placement_that_only_just_fits_comes_before_vae_tiling(saved):
    def fields(size, **more):
        return auto(size, serving={"defaults": {"size": "256x256"}, "warmup": {}}) | more

    module = {"mode": "module", "components": ["dit", "text_encoder"]}
    roomy = fields(None, offload=module, accelerator={"type": "emulated", "memoryBudget": "1Gi"})
    with started(saved(heavy_vae), **roomy) as rank_worker:
        report = rank_worker.report()
    size = sum(part.non_block_bytes for part in report.components) + report.budget.activation_bytes + 4096
    with started(saved(heavy_vae), **fields(size)) as rank_worker:
        assert (rank_worker.report().choice[:17], reasons(rank_worker)) == ("Chose module mode", [])


@pytest.mark.parametrize("accelerator_type", ["cpu", "emulated"])
def test_a_device_without_a_size_gets_no_offload(accelerator_type, saved):
    with started(
        saved("flux"), accelerator_type, offload={"mode": "auto"}, fallbackPolicy="Fail"
    ) as rank_worker:
        report = rank_worker.report()
    assert (report.backend, report.choice) == (
        "none",
        "Chose no offload, and the device sets no limit on memory.",
    )


def test_the_cpu_keeps_no_second_copy_of_its_weights_for_eviction(saved):
    with started(saved("flux"), "cpu", offload={"mode": "auto"}, quantization="int8") as rank_worker:
        assert (rank_worker.report().host_bytes, rank_worker.lanes.offload.pool.resident) == (0, set())


def test_a_real_device_is_measured(saved, accelerator):
    fields = {"type": accelerator} | ({"deviceMemory": "1Gi"} if accelerator == "emulated" else {})
    with started(saved("flux"), fields, offload={"mode": "auto"}, serving=SMALL) as rank_worker:
        assert rank_worker.report().choice.startswith("Chose no offload: it takes ")


def test_an_emulated_device_has_its_size_without_auto_too(heavy):
    folder, dit, _ = heavy
    with (
        pytest.raises(Failure, match=r"^DeviceOutOfMemory"),
        started(folder, {"type": "emulated", "deviceMemory": dit}),
    ):
        pass


@pytest.mark.exhaustive
async def test_two_ranks_choose_together(heavy, needs):
    size, choice = needs["turns", "turns"]
    async with pod(heavy[0], **auto(size, serving=LIMITED), parallel={"dataParallelSize": 2}) as running:
        assert running.report.choice == choice
        assert difference(await running.draw(REQUEST), plain(load_plain(heavy[0]), REQUEST)) <= 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("dit", ["device", "gathered"])
async def test_context_parallel_ranks_gather_what_they_choose_to_stream(dit, heavy, needs):
    size = needs["streamed", "device"][0] if dit == "device" else heavy[1] - 1
    gathers = {"layerOptions": {role: {"weightTransfer": "allgather"} for role in ("dit", "text_encoder")}}
    fields = auto(size, gathers, LIMITED) | {"parallel": {"contextParallelSize": 2}}
    async with pod(heavy[0], **fields) as running:
        assert [running.part(name).placement for name in ("text_encoder_2", "transformer")] == [
            "gathered",
            dit,
        ]
        assert difference(await running.draw(REQUEST), plain(load_plain(heavy[0]), REQUEST)) <= 1e-4


def test_a_limit_that_is_set_to_its_default_reaches_the_worker():
    spec = spec_for(TOY, **auto(None, serving={"limits": {"maxPixels": 2048 * 2048}}))
    assert "max_pixels" in config.decode(config.encode("a", spec))[1].serving.limits.model_fields_set


def test_the_preflight_plans_a_pod_that_holds_any_choice(heavy):
    folder, _, whole = heavy
    spec = spec_for(folder, "cuda", offload={"mode": "auto"})
    needs = preflight.check(spec, Folders(folder, folder), fetch=False).needs
    assert needs.memory_bytes - needs.unpinned_memory_bytes == pytest.approx(whole, rel=0.1)
    assert (needs.unpinned_memory_bytes > 3 * 2**30, needs.disk_bytes, needs.download_bytes) == (
        True,
        2**30,
        0,
    )


def test_the_preflight_refuses_no_fallback_that_a_large_device_would_avoid(saved):
    spec = spec_for(
        saved("flux"), "cuda", offload={"mode": "auto"}, quantization="int8", fallbackPolicy="Fail"
    )
    assert preflight.check(spec, Folders(TOY, TOY), fetch=False).fallback_reasons == []
