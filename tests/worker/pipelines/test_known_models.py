"""Published models are recognised from their configs and names, and ordinary ones are left alone."""

import inspect
import re

import diffusers as d
import pytest

from diffusion_api.spec import Model
from diffusion_worker.pipelines.facts import recognition
from diffusion_worker.pipelines.facts.known_models import KNOWN_MODELS
from diffusion_worker.pipelines.facts.sampling import Sampling
from diffusion_worker.pipelines.facts.schedulers import SchedulerChoice


def config(kind, **changes):
    """diffusers' own defaults are the shapes of each family's first published model."""
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    assert set(changes) <= set(defaults)
    return defaults | changes


SCHNELL = "FluxPipeline", config(d.FluxTransformer2DModel)
DEV = "FluxPipeline", config(d.FluxTransformer2DModel, guidance_embeds=True)
KLEIN = (
    "Flux2KleinPipeline",
    config(d.Flux2Transformer2DModel, num_layers=5, num_single_layers=20, num_attention_heads=24),
)
Z_IMAGE = "ZImagePipeline", config(d.ZImageTransformer2DModel)
QWEN = "QwenImagePipeline", config(d.QwenImageTransformer2DModel)
KREA = "Krea2Pipeline", config(d.Krea2Transformer2DModel)
HIDREAM = "HiDreamImagePipeline", config(d.HiDreamImageTransformer2DModel)
SD35 = "StableDiffusion3Pipeline", config(d.SD3Transformer2DModel, num_layers=38, num_attention_heads=38)
SDXL = (
    "StableDiffusionXLPipeline",
    config(d.UNet2DConditionModel, block_out_channels=(320, 640, 1280), cross_attention_dim=2048),
)
WAN_14B = "WanPipeline", config(d.WanTransformer3DModel)
WAN_5B = "WanPipeline", config(d.WanTransformer3DModel, num_attention_heads=24, num_layers=30, in_channels=48)
DISTILLED, TURBO_SHIFT = {"index": {"is_distilled": True}}, {"scheduler": {"shift": 3.0}}
SDXL_BASE = "hf://stabilityai/stable-diffusion-xl-base-1.0"


def recognised(family, uri="pvc://models/mine", index=None, scheduler=None, **fields):
    pipeline, dit = family
    model = Model.model_validate({"uri": uri} | fields)
    return recognition.recognise(
        recognition.gather(model, pipeline, {"transformer": dit}, index or {}, scheduler or {})
    )


def sampled(*arguments, **fields):
    known = recognised(*arguments, **fields)
    return (known.settings.steps, known.settings.guidance) if known else (None, None)


def own_dit(uri, **fields):
    return {"components": {"transformer": {"uri": uri} | fields}}


@pytest.mark.parametrize(
    ("family", "fields", "expected"),
    [
        (SCHNELL, {}, (4, None)),
        (DEV, {}, (None, 3.5)),
        (("FluxKontextPipeline", DEV[1]), {}, (None, 2.5)),
        (KLEIN, DISTILLED, (4, 1)),
        (KLEIN, {}, (50, 4)),
        (Z_IMAGE, TURBO_SHIFT, (8, 0)),
        (QWEN, {}, (50, 4)),
        (("QwenImageEditPlusPipeline", QWEN[1]), {}, (40, 4)),
        (KREA, DISTILLED, (8, 0)),
        (SD35, {}, (None, 4.5)),
        (WAN_14B, {"index": {"boundary_ratio": 0.875}}, (40, 4)),
    ],
)
def test_a_fine_tune_under_any_name_is_recognised_by_its_configs(family, fields, expected):
    assert sampled(family, **fields) == expected
    assert recognised(family, **fields).by == "configs"


@pytest.mark.parametrize(
    ("pipeline", "dit", "name"),
    [
        (d.FluxModularPipeline, DEV[1], "FLUX.1 dev"),
        (d.FluxKontextModularPipeline, DEV[1], "FLUX.1 Kontext"),
        (d.Flux2KleinModularPipeline, KLEIN[1], "FLUX.2 klein"),
        (d.Flux2KleinBaseModularPipeline, KLEIN[1], "FLUX.2 klein base"),
        (d.Krea2TurboModularPipeline, KREA[1], "Krea 2 Turbo"),
        (d.QwenImageEditPlusModularPipeline, QWEN[1], "Qwen-Image-Edit 2509 and 2511"),
        (d.WanModularPipeline, WAN_14B[1], "Wan"),
        (d.Wan22ModularPipeline, WAN_14B[1], "Wan 2.2 A14B text-to-video"),
        (d.Wan22Image2VideoModularPipeline, WAN_14B[1] | {"in_channels": 36}, "Wan 2.2 A14B image-to-video"),
        (
            d.WanImage2VideoModularPipeline,
            WAN_14B[1] | {"in_channels": 36, "image_dim": 1280},
            "Wan 2.1 image-to-video",
        ),
        (d.WanAnimate2ModularPipeline, config(d.WanAnimate2Transformer3DModel), "Wan-Animate-2 14B"),
        (
            d.WanAnimate2DistilledModularPipeline,
            config(d.WanAnimate2Transformer3DModel),
            "Wan-Animate-2, distilled",
        ),
        (d.PAN2ModularPipeline, config(d.PAN2Transformer3DModel), "PAN2"),
        (d.HeliosPyramidModularPipeline, config(d.HeliosTransformer3DModel), "Helios"),
        (d.HeliosPyramidDistilledModularPipeline, config(d.HeliosTransformer3DModel), "Helios-Distilled"),
        (d.Cosmos3OmniModularPipeline, config(d.Cosmos3OmniTransformer), "Cosmos 3"),
        (d.Cosmos3DistilledModularPipeline, config(d.Cosmos3OmniTransformer), "Cosmos 3, distilled"),
        (d.MiniMaxH3ImageModularPipeline, config(d.MiniMaxH3ImageTransformer2DModel), "MiniMax-H3-Image"),
        (d.PH3ImageModularPipeline, config(d.MiniMaxH3Transformer3DModel), "P-H3-Image"),
        (d.Wan22VaceModularPipeline, config(d.WanVACETransformer3DModel), "Wan"),
    ],
)
def test_a_model_is_recognised_under_its_modular_class(pipeline, dit, name):
    assert recognised((pipeline.__name__, dit)).name == name


@pytest.mark.parametrize(
    ("pipeline", "dit", "fields", "expected"),
    [
        (d.Flux3ModularPipeline, config(d.Flux3Transformer2DModel), {}, (50, 3.5)),
        (d.Flux3DistilledModularPipeline, config(d.Flux3Transformer2DModel, flow_map=True), {}, (16, None)),
        (d.AnimaModularPipeline, config(d.CosmosTransformer3DModel, num_attention_heads=16), {}, (50, 4)),
        (d.ZImageModularPipeline, Z_IMAGE[1], TURBO_SHIFT, (8, 0)),
        (d.ZImageModularPipeline, Z_IMAGE[1], {"scheduler": {"shift": 6.0}}, (50, 5)),
        (d.QwenImage21ModularPipeline, config(d.QwenImage21Transformer2DModel), {}, (40, 1)),
        (d.QwenImage21TurboModularPipeline, config(d.QwenImage21Transformer2DModel), {}, (8, None)),
        (d.Krea2ModularPipeline, KREA[1], {}, (28, 4.5)),
        (d.Ideogram4ModularPipeline, config(d.Ideogram4Transformer2DModel), {}, (48, None)),
        (d.StableDiffusion3ModularPipeline, SD35[1], {}, (None, 4.5)),
        (d.StableDiffusionXLModularPipeline, SDXL[1], {"uri": "hf://stabilityai/sdxl-turbo"}, (1, 0)),
    ],
)
def test_a_modular_image_model_gets_its_published_steps_and_guidance(pipeline, dit, fields, expected):
    assert sampled((pipeline.__name__, dit), **fields) == expected


def test_wan_5b_gets_its_publishers_size_length_and_rate():
    settings = recognised(WAN_5B).settings
    assert (settings.size, settings.frames, settings.fps) == ("1280x704", 121, 24)


@pytest.mark.parametrize(
    ("family", "uri", "fields", "expected"),
    [
        (SDXL, "hf://stabilityai/sdxl-turbo@main", {}, (1, 0)),
        (SDXL, "pvc://m/sd_xl_turbo_1.0_fp16.safetensors", {"configUri": SDXL_BASE}, (1, 0)),
        (SDXL, f"file:///hub/models--stabilityai--sdxl-turbo/snapshots/{'a' * 40}", {}, (1, 0)),
        (
            SDXL,
            "hf://ByteDance/SDXL-Lightning",
            {"weightName": "sdxl_lightning_8step.safetensors", "configUri": SDXL_BASE},
            (8, 0),
        ),
        (SDXL, SDXL_BASE, own_dit("s3://b/sdxl_lightning_4step_unet.safetensors"), (4, 0)),
        (SD35, "hf://stabilityai/stable-diffusion-3.5-large-turbo", {}, (4, 1)),
        (SD35, "pvc://m/base", own_dit("pvc://m/sd3.5_large_turbo/transformer"), (4, 1)),
        (HIDREAM, "hf://HiDream-ai/HiDream-I1-Fast", {}, (16, 0)),
        (HIDREAM, "pvc://m/full", own_dit("pvc://m/hidream_i1_dev_fp8.safetensors"), (28, 0)),
        (
            Z_IMAGE,
            "hf://Tongyi-MAI/Z-Image",
            own_dit("hf://a/b", weightName="z_image_turbo-Q4_K.gguf"),
            (8, 0),
        ),
        (KLEIN, "pvc://m/base", own_dit("pvc://m/flux-2-klein-4b-Q4_K_M.gguf"), (4, 1)),
        (QWEN, "pvc://m/base", own_dit("pvc://m/qwen_image_lightning_4steps.safetensors"), (4, 1)),
    ],
)
def test_a_distilled_form_with_its_bases_configs_is_recognised_by_name(family, uri, fields, expected):
    assert sampled(family, uri, **fields) == expected
    assert recognised(family, uri, **fields).by == "name"


@pytest.mark.parametrize(
    ("family", "uri", "fields"),
    [
        (SDXL, SDXL_BASE, {}),
        (SDXL, "hf://fans/lightning-mcqueen-xl", {}),
        (SDXL, "hf://fans/sdxl-turbocharged", {}),
        (SDXL, "hf://Lykon/dreamshaper-xl-v2-turbo", {}),
        (SDXL, "hf://sdxl-turbo/ordinary", {}),
        (SDXL, "pvc://sdxl-turbo/ordinary", {}),
        (SDXL, "pvc://m/sdxl_lightning_14step", {}),
        (SDXL, "pvc://m/juggernaut.safetensors", {"configUri": "hf://stabilityai/sdxl-turbo"}),
        (SDXL, "hf://stabilityai/sdxl-turbo", own_dit("pvc://m/juggernaut.safetensors")),
        (Z_IMAGE, "hf://Tongyi-MAI/Z-Image", {"scheduler": {"shift": 6.0}}),
        (Z_IMAGE, "hf://Tongyi-MAI/Z-Image-Turbo", TURBO_SHIFT | own_dit("pvc://m/z_image_bf16.safetensors")),
        (Z_IMAGE, "hf://ostris/Z-Image-De-Turbo", TURBO_SHIFT),
        (SCHNELL, "hf://nyanko7/flux-dev-de-distill", {}),
        (SCHNELL, "hf://ostris/OpenFLUX.1", {}),
        (KLEIN, "pvc://m/flux-2-klein-4b", {"index": {"is_distilled": False}}),
        (KLEIN, "pvc://m/klein", DISTILLED | own_dit("pvc://m/flux-2-klein-base-4b.safetensors")),
        (HIDREAM, "hf://dev/HiDream-I1-Full", {}),
    ],
)
def test_an_ordinary_model_is_not_taken_for_a_distilled_one(family, uri, fields):
    known = recognised(family, uri, **fields)
    assert not known or not known.distilled


@pytest.mark.parametrize(
    "fields",
    [
        own_dit("pvc://m/Qwen-Rapid-AIO-v5.safetensors"),
        {"loras": [{"name": "fast", "uri": "hf://lightx2v/Qwen-Image-Lightning"}]},
    ],
)
def test_a_distillation_with_no_row_does_not_get_its_bases_guidance(fields):
    assert sampled(QWEN, **fields) == (None, None)


def test_a_small_model_of_the_same_class_gets_only_the_frame_rate():
    assert recognised(("FluxPipeline", config(d.FluxTransformer2DModel, num_layers=2))) is None
    small = config(d.WanTransformer3DModel, num_attention_heads=2, num_layers=2, in_channels=48)
    settings = recognised(("WanPipeline", small)).settings
    assert (settings.steps, settings.size, settings.frames, settings.fps) == (None, None, None, 16)


@pytest.mark.parametrize(
    ("pipeline", "dit", "rate"),
    [
        (d.HunyuanVideo15Pipeline, {}, 24),
        (d.HunyuanVideoImageToVideoPipeline, {}, 24),
        (d.HunyuanVideoFramepackPipeline, {}, 30),
        (d.CogVideoXPipeline, {"patch_size_t": None}, 8),
        (d.CogVideoXImageToVideoPipeline, {"patch_size_t": 2}, 16),
        (d.MochiPipeline, {}, 30),
        (d.WanAnimatePipeline, {}, 30),
        (d.WanAnimate2ModularPipeline, {}, 24),
        (d.HeliosPyramidModularPipeline, {}, 24),
        (d.HunyuanVideo15ModularPipeline, {}, 24),
        (d.WanVACEPipeline, {}, 16),
        (d.AllegroPipeline, {}, 15),
        (d.Kandinsky5I2VPipeline, {}, 24),
    ],
)
def test_a_video_family_has_its_published_rate(pipeline, dit, rate):
    assert recognised((pipeline.__name__, dit)).settings.fps == rate


@pytest.mark.parametrize("row", KNOWN_MODELS, ids=lambda row: row.name)
def test_each_row_names_pipelines_that_diffusers_has(row):
    names = [recognition.standard_form(name)[0] for name in dir(d) if name.endswith("Pipeline")]
    assert any(re.match(row.pipelines, name) for name in names)


@pytest.mark.parametrize(
    ("asked", "base", "expected"),
    [
        (None, "EulerDiscreteScheduler", {"timestep_spacing": "trailing"}),
        ({"config": {"timestep_spacing": "linspace"}}, "DDIMScheduler", {"timestep_spacing": "linspace"}),
        ({"class_name": "EDMEulerScheduler"}, "EulerDiscreteScheduler", {}),
    ],
)
def test_lightning_gets_trailing_timesteps_unless_the_spec_rules_them_out(asked, base, expected):
    known = recognised(SDXL, "pvc://m/sdxl_lightning_4step")
    sampling = Sampling(asked and SchedulerChoice(**asked))
    saved = {"_class_name": base, "timestep_spacing": "leading"}
    assert recognition.with_needed_settings(sampling, known, saved).scheduler.config == expected
