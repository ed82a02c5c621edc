"""vLLM-Omni's fields give what plain diffusers gives with the same setting, for that request alone."""

from dataclasses import replace
from pathlib import Path

import diffusers
import pytest

from diffusion_worker.pipelines import request_settings
from diffusion_worker.pipelines.argument_names import describe_parameters
from diffusion_worker.pipelines.standard.adapter import StandardAdapter
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.capabilities import Parameter
from tests import unusual_pipelines as unusual
from tests import zoo
from tests.worker.harness import BOTH, PHOTO, difference, load_plain, params_of, plain, started
from tests.zoo import PICTURE, PROMPT, VIDEO

REQUEST = {"prompt": PROMPT, "size": "32x32", "num_inference_steps": 3}


def serving(folder, **fields):
    """Yields a function from a request's fields to its output and the fields that were warned of."""
    with started(folder, offload=BOTH, **fields) as rank_worker:

        def run(images=None, **request):
            warnings = []
            params = params_of(rank_worker, images, warnings, **REQUEST | request)
            return rank_worker.runner.run_unchecked(params), [text.split()[0] for text in warnings]

        run.rank_worker = rank_worker
        yield run


@pytest.fixture(scope="module")
def wan(saved):
    yield from serving(saved("wan22"))


@pytest.fixture(scope="module")
def flux(saved):
    yield from serving(saved("flux"))


def shifted(pipeline, **shift):
    pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, **shift)
    return pipeline


def test_wans_fields_equal_plain_diffusers_and_last_for_one_request(wan, saved):
    folder = saved("wan22")
    usual = plain(load_plain(folder), VIDEO)
    for fields, theirs, arguments in (
        ({"flow_shift": 12}, shifted(load_plain(folder), flow_shift=12.0), {}),
        ({"boundary_ratio": 0.1}, load_plain(folder, boundary_ratio=0.1), {}),
        ({"guidance_scale_2": 2}, load_plain(folder), {"guidance_scale_2": 2.0}),
    ):
        ours, warned = wan(num_frames=9, **fields)
        assert difference(ours, plain(theirs, VIDEO | arguments)) <= 1e-4 < difference(ours, usual), fields
        assert warned == []
    assert difference(wan(num_frames=9)[0], usual) <= 1e-4


def test_the_second_guidance_is_named_if_the_first_turns_guidance_off(wan):
    assert wan(num_frames=1, guidance_scale=1, guidance_scale_2=3)[1] == ["guidance_scale_2"]


def test_vllm_omnis_fields_for_video_that_have_no_equal_are_named(wan):
    fields = {"quality": "lossless", "enable_frame_interpolation": True, "generate_sound": True}
    neutral = {"num_outputs_per_prompt": 1, "frame_interpolation_exp": 1, "frame_interpolation_scale": 1.0}
    assert wan(num_frames=1, **fields, **neutral)[1] == list(fields)


def test_generate_sound_reaches_a_pipeline_that_makes_sound_if_asked(wan, monkeypatch):
    declared = wan.rank_worker.capabilities.tasks["generate"]
    described = describe_parameters({"enable_sound": Parameter(frozenset({"bool"}), False)})
    monkeypatch.setitem(declared, "enable_sound", described["enable_sound"])
    assert params_of(wan.rank_worker, prompt="a", generate_sound=True).arguments["enable_sound"]


def test_an_euler_schedulers_shift_equals_plain_diffusers_in_an_edit(flux, saved):
    theirs = diffusers.FluxImg2ImgPipeline(**shifted(load_plain(saved("flux")), shift=5.0).components)
    ours, usual = (flux({"image": PHOTO}, **fields)[0] for fields in ({"flow_shift": 5}, {}))
    assert difference(ours, plain(theirs, PICTURE | {"image": PHOTO})) <= 1e-4 < difference(ours, usual)


def test_tiling_and_slicing_equal_plain_diffusers_and_last_for_one_request(flux, saved):
    theirs, large = load_plain(saved("flux")), PICTURE | {"width": 64, "num_images_per_prompt": 2}
    usual = plain(theirs, large)
    theirs.vae.enable_tiling()
    theirs.vae.enable_slicing()
    ours, _ = flux(size="64x32", n=2, vae_use_tiling=True, vae_use_slicing=True)
    assert difference(ours, plain(theirs, large)) <= 1e-4 < difference(ours, usual)
    assert difference(flux(size="64x32", n=2)[0], usual) <= 1e-4


def test_a_cancelled_request_leaves_no_setting_behind(flux, monkeypatch):
    def cancel():
        raise RequestError(499, "The request was cancelled.")

    usual, _ = flux(size="64x32")
    with monkeypatch.context() as patch, pytest.raises(RequestError):
        patch.setattr(flux.rank_worker.runner, "on_step", cancel)
        flux(flow_shift=5, vae_use_tiling=True)
    assert difference(flux(size="64x32")[0], usual) == 0


def test_tiling_that_the_worker_needs_stays_on(flux, monkeypatch):
    monkeypatch.setitem(flux.rank_worker.capabilities.settings, "vae_use_tiling", True)
    assert flux(vae_use_tiling=False)[1] == ["vae_use_tiling"]


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        diffusers.UniPCMultistepScheduler(),
        diffusers.DPMSolverMultistepScheduler(use_flow_sigmas=True, use_karras_sigmas=True),
        diffusers.DDIMScheduler(),
    ],
    ids=["from the size", "no flow", "Karras", "no shift"],
)
def test_a_shift_that_the_scheduler_does_not_read_is_not_offered(scheduler):
    pipeline = diffusers.DDPMPipeline(None, scheduler)
    assert request_settings.current(pipeline) == {}


def test_guidance_is_named_if_the_pipelines_config_turns_it_off(flux, monkeypatch):
    assert flux(guidance_scale=7)[1] == []
    monkeypatch.setattr(
        flux.rank_worker, "_capabilities", replace(flux.rank_worker.capabilities, never_guides=True)
    )
    assert flux(guidance_scale=7)[1] == ["guidance_scale"]


def test_only_a_distilled_klein_never_guides():
    klein = zoo.make(unusual.flux2_klein)
    adapter = StandardAdapter(Path(), {"_class_name": type(klein).__name__})
    for distilled in (False, True):
        klein.register_to_config(is_distilled=distilled)
        assert adapter.never_guides(klein, [klein.transformer]) == distilled
