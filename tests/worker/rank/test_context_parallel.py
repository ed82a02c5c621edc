"""Real rank processes that split a request's tokens give what one process gives, with every feature."""

import asyncio
import io

import av
import diffusers
import numpy as np
import pytest
from torch._inductor import compile_fx

from diffusion_api.reasons import Failure
from diffusion_worker.media.values import VideoWithSound
from diffusion_worker.planner import preflight
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.request_error import RequestError
from diffusion_worker.sources.base import Folders
from tests import input_pipelines, zoo
from tests.image_files import encoded
from tests.support import eventually, levels_apart, pixels_of
from tests.worker.acceleration.caches import cache
from tests.worker.compression.test_workers import wide_flux
from tests.worker.harness import (
    BOTH,
    PHOTO,
    TOLERANCE,
    arguments_of,
    difference,
    generate,
    load_plain,
    plain,
    spec_for,
    started,
)
from tests.worker.pod import pod
from tests.worker.process import launched
from tests.worker.rank.auto import LIMITED, MIB, REQUEST, SMALL, auto, heavy_flux
from tests.worker.rank.budgets import budgeted
from tests.zoo import PICTURE, VIDEO

pytestmark = pytest.mark.slow
TWO, FOUR = {"contextParallelSize": 2}, {"contextParallelSize": 4}
TRUE_CFG = {"true_cfg_scale": 2.0, "negative_prompt": "rain"}
ODD = REQUEST | {"width": 20, "height": 28, "max_sequence_length": 13}  # 35 tokens of image.
SHORT = {"max_sequence_length": 13}
ODD_VIDEO = VIDEO | {"width": 48, "height": 48}
PROMPTS = {"prompt": ["a fox", zoo.PROMPT]}
SHARING = budgeted(2**26, parallel=TWO, offload=BOTH | {"layerOptions": {"dit": {"residentLayers": 1}}})


def ltx_image_to_video():
    return diffusers.LTXImageToVideoPipeline(**zoo.ltx_video().components)


FAMILIES = {
    "flux": ("flux", [REQUEST, ODD | TRUE_CFG, REQUEST | {"max_sequence_length": 1}]),
    "flux kontext": ("flux-kontext", [ODD | {"image": PHOTO, "max_area": 560, "_auto_resize": False}]),
    "flux controlnet": (
        input_pipelines.flux_union_controlnet,
        [ODD | {"control_image": PHOTO.resize((20, 28)), "control_mode": 1}],
    ),
    "flux2": ("flux2", [REQUEST, ODD]),
    "qwen-image": ("qwen-image", [PICTURE | TRUE_CFG, PICTURE | {"width": 48, "height": 48} | PROMPTS]),
    "wan 2.1": ("wan21", [VIDEO, ODD_VIDEO | SHORT]),
    "wan 2.2": ("wan22", [VIDEO, ODD_VIDEO | SHORT]),
    "wan image-to-video": ("wan-i2v", [ODD_VIDEO | {"image": PHOTO.resize((48, 48))}]),
    "wan ti2v": (
        input_pipelines.wan_that_ignores_the_last_frame,
        [ODD_VIDEO | {"image": PHOTO.resize((48, 48))}],
    ),
    "ltx": ("ltx-video", [VIDEO, VIDEO | {"width": 96} | SHORT]),
    "ltx image-to-video": (ltx_image_to_video, [VIDEO | {"image": PHOTO}]),
}


ON_FOUR = ["flux", "flux2", "qwen-image", "wan 2.2", "ltx"]


@pytest.mark.parametrize(
    ("family", "ranks"), [(name, 2) for name in FAMILIES] + [(name, 4) for name in ON_FOUR]
)
@pytest.mark.sample("ltx-2")
async def test_each_family_gives_the_output_of_plain_diffusers(family, ranks, saved):
    source, requests = FAMILIES[family]
    reference, fields = (
        load_plain(saved(source)),
        {"parallel": {"contextParallelSize": ranks}, "offload": BOTH},
    )
    async with pod(saved(source), **fields) as running:
        assert running.reasons == []
        for seed, arguments in enumerate(requests):
            expected = plain(reference, arguments, seed)
            assert difference(await running.draw(arguments, seed), expected) <= TOLERANCE, arguments


MODULAR = ["qwen-image", "wan22", "helios", "pan2", "ltx25", "minimax-h3", "minimax-h3-image"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [f"modular-{name}" for name in MODULAR])
async def test_a_modular_pipeline_gives_the_output_of_plain_diffusers(name, saved):
    arguments = arguments_of(name)
    async with pod(saved(name), parallel=TWO, offload=BOTH) as running:
        output = await running.draw(arguments)
        assert running.reasons == []
    pixels = output.frames if isinstance(output, VideoWithSound) else output
    assert difference(pixels, plain(load_plain(saved(name)), arguments)) <= TOLERANCE


def fail_at_width_24(index):
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock as Block

    def forward(self, hidden_states, *args, _plain=Block.forward, **kwargs):
        if hidden_states.shape[1] == 6 * 8 // 2:  # So the block gets only this rank's half.
            raise ValueError("injected")
        return _plain(self, hidden_states, *args, **kwargs)

    Block.forward = forward


async def test_loras_and_shared_passes_are_right_after_a_bad_a_failed_and_a_cancelled_request(saved, loras):
    (listed, pictures), reference = loras, load_plain(saved("flux"))
    fields = SHARING | {
        "model": {"loras": listed},
        "cache": {"promptEmbeddings": True},
        "serving": SMALL | LIMITED,
    }
    async with pod(saved("flux"), prepare=fail_at_width_24, **fields) as running:
        for changes, status in (({"max_sequence_length": 513}, 400), ({"width": 24}, 500)):
            with pytest.raises(RequestError) as raised:
                await running.draw(REQUEST | TRUE_CFG | changes)
            assert raised.value.status == status
        before, cancelled = running.steps(), running.draw(ODD | TRUE_CFG | {"num_inference_steps": 150})
        await running.until(lambda: running.steps() > before + 4)
        cancelled.cancel()
        for lora in (("a", 1.0), None):
            assert difference(await running.draw(lora=lora), pictures[lora]) <= TOLERANCE
        shared = running.report.shared_passes
        assert difference(await running.draw(ODD | TRUE_CFG), plain(reference, ODD | TRUE_CFG)) <= TOLERANCE
        assert (running.report.shared_passes - shared, running.report.separate_passes) == (2 * 2, None)


@pytest.mark.exhaustive
async def test_an_even_and_an_uneven_pass_share_a_trip(saved):
    """Each letter is a token, so these prompts give each order of the two kinds."""
    reference = load_plain(saved("qwen-image"))
    async with pod(saved("qwen-image"), **SHARING) as running:
        for prompt, negative in (("fox", "rain"), ("boat", "fog")):
            arguments = PICTURE | TRUE_CFG | {"prompt": prompt, "negative_prompt": negative}
            assert difference(await running.draw(arguments), plain(reference, arguments)) <= TOLERANCE
        assert (running.report.shared_passes, running.report.wasted_passes) == (2 * 2 * 2, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["first_block", "mag_cache"])
async def test_a_step_cache_with_shared_passes_skips_what_one_rank_skips(backend, saved):
    """Qwen-Image is split as its first block begins, which is where a step cache looks."""
    folder, arguments = saved("qwen-image"), PICTURE | TRUE_CFG | {"num_inference_steps": 8}
    with started(folder, cache=cache(backend)) as alone:
        expected, skipped = generate(alone, arguments), alone.report().cached_passes
    async with pod(folder, cache=cache(backend), **SHARING) as running:
        assert difference(await running.draw(arguments), expected) <= TOLERANCE
        assert running.reasons == []
        assert running.report.cached_passes == 2 * skipped > 0 < running.report.shared_passes


ALIKE = {
    "int8": {"quantization": "int8", "offload": BOTH},
    "fp8": {"quantization": "fp8"},
    "module mode": {"offload": BOTH | {"mode": "module"}},
    "a backend with no parallel form in diffusers": {"attentionBackend": "_native_math"},
    "tensor parallel": {"parallel": TWO | {"tensorParallelSize": 2}},
    "data parallel": {"parallel": TWO | {"dataParallelSize": 2}, "offload": BOTH},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ALIKE)
async def test_a_feature_gives_what_it_gives_on_one_rank(name, saved):
    requests = [REQUEST, ODD | TRUE_CFG]
    with started(saved("flux"), quantization=ALIKE[name].get("quantization", "none")) as alone:
        expected = [generate(alone, arguments) for arguments in requests]
    async with pod(saved("flux"), **{"parallel": TWO} | ALIKE[name]) as running:
        assert max(map(difference, await asyncio.gather(*map(running.draw, requests)), expected)) <= TOLERANCE


@pytest.mark.exhaustive
async def test_compression_changes_no_bit(saved):
    images = []
    for how in ("none", "lossless"):
        offload = {"mode": "layer", "components": ["dit"], "compression": how}
        fields = {
            "offload": offload,
            "model": {"dtype": "bfloat16"},
            "serving": SMALL,
            "fallbackPolicy": "Fail",
        }
        async with pod(saved(wide_flux), parallel=TWO, **fields) as running:
            images.append((await running.draw(ODD), running.part().pinned_bytes))
    assert np.array_equal(images[0][0], images[1][0])
    assert images[1][1] < 0.8 * images[0][1]


@pytest.mark.exhaustive
async def test_auto_measures_smaller_activations_and_keeps_a_record_for_each_split(saved, tmp_path):
    serving = {"defaults": {"size": "128x128"}, "limits": {"maxPixels": 128 * 128, "maxImages": 1}}
    folder, activations = saved(heavy_flux), []
    expected = plain(load_plain(folder), ODD)
    for ranks, measurements in ((1, "measured"), (2, "measured"), (2, "reused")):
        fields = auto(64 * MIB, serving=serving) | {"parallel": {"contextParallelSize": ranks}}
        async with pod(folder, cache_folder=tmp_path, **fields) as running:
            assert running.report.measurements == measurements
            assert difference(await running.draw(ODD), expected) <= TOLERANCE
            activations.append(running.report.budget.activation_bytes)
    assert activations[1] == activations[2] < activations[0]


@pytest.mark.exhaustive
async def test_ranks_lend_the_same_blocks_to_a_large_request(saved):
    folder, large = saved(heavy_flux), ODD | {"width": 84, "height": 84}
    async with pod(folder, parallel=TWO, **auto(14 * MIB, serving={"limits": {"maxImages": 1}})) as running:
        assert difference(await running.draw(large), plain(load_plain(folder), large)) <= TOLERANCE
        reports = running.supervisor.lone.version.loaded.rank_reports
        assert reports[0].evicted_blocks == reports[1].evicted_blocks > 0
        assert reports[0].choice == reports[1].choice


def compile_as_traced(index):
    Emulated.compiles_unasked, compile_fx.compile_fx = True, lambda module, *_, **__: module


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["flux", "qwen-image"])
async def test_the_graphs_of_the_start_serve_even_and_uneven_requests(family, saved):
    requests = FAMILIES[family][1]
    fields = auto(64 * MIB, serving={"limits": {"maxPixels": 48 * 48, "maxImages": 2}}) | {"parallel": TWO}
    async with pod(saved(family), prepare=compile_as_traced, **fields) as running:
        assert (running.reasons, running.report.compilation[:13]) == ([], "Compiled into")
        for arguments in requests:
            expected = plain(load_plain(saved(family)), arguments)
            assert difference(await running.draw(arguments), expected) <= TOLERANCE


@pytest.mark.exhaustive
@pytest.mark.parametrize("asked", [True, False])
async def test_helios_which_is_split_within_its_blocks_compiles_only_if_asked(asked, saved):
    folder, arguments = saved("modular-helios"), arguments_of("modular-helios")
    limits = {"maxPixels": 64 * 64, "maxFrames": 33}
    fields = {"compile": True} if asked else auto(256 * MIB) | {"serving": {"limits": limits}}
    async with pod(folder, prepare=compile_as_traced, parallel=TWO, **fields) as running:
        assert running.reasons == ([] if asked else [("CompileSkipped", None)])
        assert difference(await running.draw(arguments), plain(load_plain(folder), arguments)) <= TOLERANCE


@pytest.mark.exhaustive
async def test_inductor_compiles_a_split_block_once_for_any_number_of_tokens(saved):
    reference, serving = load_plain(saved("wan21")), {"defaults": {"size": "32x32", "frames": 9}}
    async with pod(saved("wan21"), parallel=TWO, compile=True, serving=serving) as running:
        counts = []
        for arguments in (VIDEO, ODD_VIDEO):
            assert difference(await running.draw(arguments), plain(reference, arguments)) <= TOLERANCE
            counts.append(running.report.compilations)
    assert counts[0] == counts[1] > 0


@pytest.mark.exhaustive
def test_an_unseeded_edit_is_what_its_seed_gives_and_a_whole_pass_gets_a_warning(saved, tmp_path):
    spec = {"model": {"uri": f"file://{saved('flux')}"}, "accelerator": {"type": "cpu"}, "parallel": TWO}
    arguments = {"prompt": "a fox", "num_inference_steps": 4}
    with launched(tmp_path, spec | {"serving": SMALL}, forked=True) as worker:
        short = worker.ready().draw(num_inference_steps=2, extra_params={"max_sequence_length": 1})
        edit = worker.http.post("/v1/images/edits", data=arguments, files={"image": encoded(PHOTO)})
    assert "ran at the speed of one GPU" in short.headers["Warning"]
    assert "speed" not in edit.raise_for_status().headers.get("Warning", "")
    reference = diffusers.FluxImg2ImgPipeline(**load_plain(saved("flux")).components)
    expected = plain(reference, PICTURE | arguments | {"image": PHOTO}, edit.json()["seed"])
    assert levels_apart(pixels_of(edit.json()["data"][0]["b64_json"]), expected[0]) <= 1


@pytest.mark.exhaustive
def test_a_video_job_gives_the_video_of_one_rank(saved, tmp_path):
    videos, body = (
        [],
        {"prompt": "a fox", "size": "48x48", "num_frames": 9, "num_inference_steps": 3, "seed": 1},
    )
    for ranks in (1, 2):
        spec = {"model": {"uri": f"file://{saved('wan22')}"}, "accelerator": {"type": "cpu"}}
        spec |= {
            "parallel": {"contextParallelSize": ranks},
            "serving": {"defaults": {"size": "32x32", "frames": 5}},
        }
        with launched(tmp_path / str(ranks), spec, forked=True) as worker:
            http = worker.ready().http
            job = "/v1/videos/" + http.post("/v1/videos", json=body).raise_for_status().json()["id"]
            eventually(lambda http=http, job=job: http.get(job).json()["status"] == "completed")
            with av.open(io.BytesIO(http.get(f"{job}/content").content)) as file:
                videos.append(np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]))
    assert np.abs(videos[0].astype(int) - videos[1]).mean() < 2


def test_the_preflight_names_the_models_that_have_a_plan(saved):
    folder = saved("sd3")
    with pytest.raises(
        Failure, match=r"^ParallelismUnsupported.*SD3Transformer2DModel.*WanTransformer3DModel"
    ):
        preflight.check(spec_for(folder, parallel=TWO), Folders(folder, folder), False, None)
