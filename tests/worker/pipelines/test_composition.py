"""Pipelines put together from several folders, or given another class or scheduler."""

import shutil

import diffusers as d
import pytest
import torch

from diffusion_api.reasons import Failure
from diffusion_worker.config import WorkerConfig
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.planner import auto, dry_run
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from tests import unusual_pipelines, zoo
from tests.worker.harness import (
    BOTH,
    PHOTO,
    component,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    spec_for,
    started,
)
from tests.zoo import PICTURE, WIDTH

pytestmark = pytest.mark.slow


def kept(model, folder, **options):
    """Save a model with weights of its own. A new ControlNet's last layers are zero, and would do nothing."""
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, **options)
    return {"uri": f"file://{folder}"}


def planned(folder, model, **fields):
    """The plan, with the checks of the preflight."""
    spec = spec_for(folder, model=model, **{"offload": BOTH} | fields)
    info = inspect_pipeline(fetcher.fetch(spec.model, Folders(folder, folder), lambda _: None), spec.model)
    dry_run.check(info, config := WorkerConfig.resolve(spec))
    return auto.candidates(info, config, open_platform(spec.accelerator))[0]


def flux_controlnet():
    sizes = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}
    return d.FluxControlNetModel(in_channels=16, num_layers=2, num_single_layers=2, **sizes, **zoo.heads())


def z_image_controlnet():
    """Its pipeline gives it some of the DiT's own modules."""
    sizes = {"dim": WIDTH, "n_heads": 2, "n_kv_heads": 2, "control_in_dim": 4}
    return d.ZImageControlNetModel(control_layers_places=[0, 1, 2, 3], **sizes)


CONTROLLED = {
    "flux": (flux_controlnet, "FluxControlNetPipeline", "control_image"),
    "z-image": (z_image_controlnet, "ZImageControlNetPipeline", "control_image"),
    "sdxl": (
        lambda: unusual_pipelines.controlnet(zoo.sdxl().unet),
        "StableDiffusionXLControlNetPipeline",
        "image",
    ),
}


def with_controlnet(family, folder, **override):
    build, pipeline_class, _ = CONTROLLED[family]
    return {"pipelineClass": pipeline_class, "components": {"controlnet": kept(build(), folder) | override}}


@pytest.mark.parametrize("family", CONTROLLED)
def test_an_added_controlnet_streams_with_the_dit(family, saved, tmp_path, accelerator):
    build, pipeline_class, argument = CONTROLLED[family]
    model, arguments = with_controlnet(family, tmp_path), PICTURE | {argument: PHOTO}
    with started(saved(family), accelerator, model=model, offload=BOTH) as rank_worker:
        ours = generate(rank_worker, arguments)
        reported = component(rank_worker, "controlnet")
        assert reasons(rank_worker) == []
    controlnet = type(build()).from_pretrained(tmp_path)
    assert reported.placement == "streamed"
    assert reported.weight_bytes < 1.01 * sum(weight.nbytes for weight in controlnet.parameters())
    device = open_platform(spec_for(tmp_path, accelerator).accelerator).device
    theirs = getattr(d, pipeline_class).from_pretrained(saved(family), controlnet=controlnet).to(device)
    assert difference(ours, plain(theirs, arguments)) <= 1e-4
    assert difference(ours, plain(theirs, arguments | {"controlnet_conditioning_scale": 0.0})) > 1e-3


def test_the_plan_counts_a_controlnet_in_each_step(saved, tmp_path):
    plan = planned(saved("flux"), with_controlnet("flux", tmp_path))
    blocks = [*(net := flux_controlnet()).transformer_blocks, *net.single_transformer_blocks]
    extra = sum(weight.nbytes for block in blocks for weight in block.parameters())
    assert plan.step_bytes == planned(saved("flux"), {}).step_bytes + extra


@pytest.mark.parametrize(
    ("override", "offload"), [({"role": "other"}, BOTH), ({}, {"mode": "module", "components": ["dit"]})]
)
def test_a_controlnet_stays_on_the_device_on_request_and_in_module_mode(override, offload, saved, tmp_path):
    plan = planned(saved("flux"), with_controlnet("flux", tmp_path, **override), offload=offload)
    assert {p.name: p.mode for p in plan.placements}["controlnet"] == "device"


def test_a_models_own_controlnet_cannot_stop_a_start_under_fail(saved, tmp_path):
    folder = shutil.copytree(saved(unusual_pipelines.sdxl_controlnet_img2img), tmp_path / "model")
    controlnet = d.ControlNetModel.from_pretrained(folder / "controlnet")
    controlnet.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    shutil.rmtree(folder / "controlnet")
    shutil.move(tmp_path / "pickled", folder / "controlnet")
    assert planned(folder, {}, fallbackPolicy="Fail").fallbacks == ()
    assert [fallback.component for fallback in planned(folder, {}).fallbacks] == ["controlnet"]


def test_an_added_component_runs_in_the_dits_dtype(saved, tmp_path):
    model = with_controlnet("flux", tmp_path)
    model["components"]["transformer"] = {"dtype": "bfloat16"}
    with started(saved("flux"), model=model, offload=BOTH) as rank_worker:
        assert component(rank_worker, "controlnet").dtype == "bfloat16"
        assert generate(rank_worker, PICTURE | {"control_image": PHOTO}).std() > 0.01


def tiny_vae():
    sizes = {"encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8)}
    return d.AutoencoderTiny(num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), **sizes)


@pytest.mark.parametrize(
    ("name", "build", "subfolder", "weight_name"),
    [
        ("vae", zoo.vae, "", None),
        ("vae", tiny_vae, "", None),
        ("unet", lambda: zoo.sdxl().unet, "unet", None),
        ("text_encoder", zoo.clip, "fine tunes/v2", "fine tunes/v2"),
    ],
)
def test_a_component_from_another_folder_replaces_the_bases(
    name, build, subfolder, weight_name, saved, tmp_path
):
    kept(replacement := build().eval(), tmp_path / "other" / subfolder)
    base = shutil.copytree(saved("sdxl"), tmp_path / "base")
    next((base / name).glob("*.safetensors")).unlink()
    override = {"uri": f"file://{tmp_path}/other"} | ({"weightName": weight_name} if weight_name else {})
    with started(base, model={"components": {name: override}}, offload=BOTH) as rank_worker:
        ours = generate(rank_worker)
        assert reasons(rank_worker) == []
    assert difference(ours, plain(load_plain(saved("sdxl"), **{name: replacement}))) <= 1e-4
    assert difference(ours, plain(load_plain(saved("sdxl")))) > 1e-2


@pytest.mark.parametrize(
    ("name", "build", "more", "words"),
    [
        ("unet", flux_controlnet, {}, "is a FluxControlNetModel, and the pipeline needs a UNet2D"),
        (
            "vae",
            lambda: d.AutoencoderKL(latent_channels=16),
            {},
            "latent_channels is 16, and the base's is 4",
        ),
        ("text_encoder", zoo.t5, {}, "model_type is t5"),
        ("controlnet", flux_controlnet, {}, "set model.pipelineClass"),
        (
            "controlnet",
            flux_controlnet,
            {"pipelineClass": "StableDiffusionXLControlNetPipeline"},
            "is a FluxControlNetModel, and the pipeline needs a ControlNetModel",
        ),
        ("vae", zoo.vae, {"pipelineClass": "StableDiffusionXLControlNetPipeline"}, "needs a controlnet"),
        ("vae", zoo.vae, {"pipelineClass": "FluxPipeline"}, "needs a transformer"),
        ("vae", zoo.vae, {"pipelineClass": "StableDiffusionXLPipelin"}, "StableDiffusionXLPipeline"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused_before_loading(name, build, more, words, saved, tmp_path):
    with pytest.raises(Failure, match=words):
        planned(saved("sdxl"), {"components": {name: kept(build(), tmp_path)}} | more)


def test_a_pipeline_class_of_another_architecture_is_refused(saved):
    with pytest.raises(Failure, match="is a FluxTransformer2DModel, and the pipeline needs a QwenImage"):
        planned(saved("flux"), {"pipelineClass": "QwenImagePipeline"})


@pytest.mark.parametrize(
    ("family", "class_name", "config"),
    [
        ("sdxl", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        ("sdxl", None, {"timestep_spacing": "trailing"}),
        ("flux", None, {"shift": 5}),
    ],
)
def test_the_scheduler_is_the_one_that_the_spec_asks_for(family, class_name, config, saved):
    scheduler = {"config": config} | ({"className": class_name} if class_name else {})
    with started(saved(family), model={"scheduler": scheduler}, offload=BOTH) as rank_worker:
        first, second = generate(rank_worker), generate(rank_worker)
    theirs = load_plain(saved(family))
    assert difference(first, plain(theirs)) > 1e-3
    kind = getattr(d, class_name) if class_name else type(theirs.scheduler)
    theirs.scheduler = kind.from_config(theirs.scheduler.config, **config)
    assert difference(first, plain(theirs)) <= 1e-4
    assert difference(first, second) == 0


@pytest.mark.parametrize(
    ("family", "scheduler", "words"),
    [
        ("sdxl", {"className": "EulerScheduler"}, "diffusers has no EulerScheduler"),
        ("sdxl", {"className": "AutoencoderKL"}, "diffusers has no"),
        ("sdxl", {"config": {"use_karras_sigma": True}}, "no such setting.*use_karras_sigmas"),
        ("sdxl", {"config": {"use_karras_sigmas": "false"}}, "Remove its quotes"),
        ("sdxl", {"config": {"beta_schedule": "wavy"}}, "refuses its settings"),
        ("sdxl", {"config": {"timestep_spacing": "wavy"}}, "refuses its settings"),
        ("sdxl", {"className": "FlowMatchEulerDiscreteScheduler"}, "would be noise"),
        ("flux", {"className": "DDIMScheduler"}, "would be noise"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused_before_loading(family, scheduler, words, saved):
    with pytest.raises(Failure, match=words):
        planned(saved(family), {"scheduler": scheduler})
