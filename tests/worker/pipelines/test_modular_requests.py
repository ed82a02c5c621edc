"""What a request may ask of a modular pipeline, and what becomes of it."""

import json
import shutil
from contextlib import ExitStack
from functools import cache

import diffusers
import numpy as np
import pytest
import torch

from diffusion_api.reasons import Failure
from diffusion_worker.pipelines.modular import guiders
from diffusion_worker.request_error import RequestError
from tests import zoo
from tests.modular_zoo import FAMILIES, load_plain, plain
from tests.modular_zoo.forms import form_for
from tests.support import levels_apart
from tests.worker.harness import PHOTO, params_of, started
from tests.worker.in_process import png, served
from tests.worker.pipelines.prompts import cut, run

pytestmark = pytest.mark.slow
SMALL = {"size": "32x32"}
PLAIN = {"prompt": zoo.PROMPT, "width": 32, "height": 32, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def worker(saved):
    """A function from a family's name to its worker, which the tests share."""
    with ExitStack() as stack:

        @cache
        def of(name, *workflows):
            fields = {"model": {"workflows": list(workflows)}, "cache": {"promptEmbeddings": True}}
            return stack.enter_context(served(saved(f"modular-{name}"), **fields))

        yield of


def warnings(worker, files=None, **fields):
    reply = worker.post(files or {}, **SMALL | fields)
    assert reply.status_code == 200, reply.text
    return [each.split('"')[1] for each in reply.headers.get_list("warning")]


def refused_field(worker, files=None, **fields):
    reply = worker.post(files or {}, **SMALL | fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["param"]


def guider_of(name="guider", kind=diffusers.ClassifierFreeGuidance, **config):
    return guiders.Guider(name, kind, kind(**config).config, name.replace("guider", "guidance_scale"))


def test_a_requests_guider_keeps_the_class_and_the_other_settings():
    new = guider_of(kind=diffusers.AdaptiveProjectedGuidance, eta=0.5).new({"guidance_scale": 3.0})
    assert (type(new), new.guidance_scale, new.eta) == (diffusers.AdaptiveProjectedGuidance, 3.0, 0.5)


@pytest.mark.parametrize(
    ("config", "scale", "passes"),
    [
        ({}, 0.0, 1),
        ({}, 0.5, 1),
        ({"use_original_formulation": True}, 0.0, 1),
        ({"use_original_formulation": True}, 0.5, 2),
        ({"enabled": False}, None, 1),
        ({"enabled": False}, 3.0, 2),
    ],
)
def test_a_scale_turns_guidance_on_and_off_as_in_the_standard_pipeline(config, scale, passes):
    arguments = {} if scale is None else {"guidance_scale": scale}
    assert guider_of(**config).new(arguments).num_conditions == passes


def test_the_second_expert_follows_the_first_scale_unless_it_has_its_own():
    second = guider_of("guider_2", guidance_scale=3.0)
    asked = [{}, {"guidance_scale": 5.0}, {"guidance_scale": 5.0, "guidance_scale_2": 2.0}]
    assert [second.new(each).guidance_scale for each in asked] == [3.0, 5.0, 2.0]


def test_the_sound_has_a_scale_of_its_own():
    sound = guider_of("audio_guider", diffusers.LTX2Guidance, guidance_scale=7.0)
    asked = [{"guidance_scale": 2.0}, {"audio_guidance_scale": 4.0}]
    assert [sound.new(each).guidance_scale for each in asked] == [7.0, 4.0]


def test_a_schedule_of_scales_is_made_for_any_number_of_steps():
    defaults = {"num_inference_steps": 4, "guidance_schedule": (7.0, 7.0, 7.0, 3.0)}
    asked = [{}, {"num_inference_steps": 8}, {"guidance_scale": 5.0, "num_inference_steps": 2}]
    made = [guiders.with_schedule(each, defaults)["guidance_schedule"] for each in asked]
    assert made == [[7.0, 7.0, 7.0, 3.0], [7.0] * 6 + [3.0] * 2, [5.0, 5.0]]


def test_the_model_card_lists_only_what_a_request_can_send(worker):
    tasks = worker("qwen-image").card()["tasks"]
    assert list(tasks) == ["generate", "edit", "inpaint"]
    assert set(tasks["generate"]["extra_params"]) == {"max_sequence_length", "sigmas", "guidance_rescale"}
    assert tasks["generate"]["defaults"] == {
        "num_inference_steps": 50,
        "guidance_scale": 4.0,
        "size": "1024x1024",
    }


def test_an_unknown_input_is_refused(worker):
    assert refused_field(worker("qwen-image"), extra_params={"latents": 1}) == "extra_params.latents"


def test_an_input_that_a_block_rejects_is_named(worker):
    field = refused_field(worker("qwen-image"), extra_params={"max_sequence_length": 2000})
    assert field == "extra_params.max_sequence_length"


def test_a_negative_prompt_without_guidance_is_warned_of(worker):
    (warning,) = warnings(worker("qwen-image"), guidance_scale=1, negative_prompt="dull")
    assert warning.startswith("negative_prompt has no effect")


def test_several_images_are_those_of_plain_diffusers(worker):
    qwen = worker("qwen-image")
    expected = plain(load_plain(qwen.folder), PLAIN | {"num_images_per_prompt": 2})
    assert levels_apart(qwen.result({}, n=2, **SMALL), expected) <= 1


def test_a_cached_prompt_gets_its_negative_embeddings_when_a_later_request_guides(worker):
    qwen, prompt = worker("qwen-image"), "a prompt that comes three times"
    pipeline, hits = load_plain(qwen.folder), []
    for scale in (1.0, 3.0, 5.0):
        expected = plain(pipeline, PLAIN | {"prompt": prompt, "guidance_scale": scale})
        assert levels_apart(qwen.result({}, prompt=prompt, guidance_scale=scale, **SMALL), expected) <= 1
        hits.append(qwen.report().prompt_cache_hits)
    assert np.diff(hits).tolist() == [0, 1]


@pytest.fixture(scope="module")
def qwen_rank(saved):
    with started(saved("modular-qwen-image"), cache={"promptEmbeddings": True}) as rank_worker:
        yield rank_worker


def test_a_prompt_that_is_cut_after_its_encoder_is_warned_of_each_time(qwen_rank):
    told = [run(qwen_rank, max_sequence_length=length)[1] for length in (4, 4, 512)]
    assert told == [[cut("prompt", "tokenizer", 4)]] * 2 + [[]]


def test_a_failed_inpainting_is_no_black_image(qwen_rank):
    decoder = qwen_rank.runner.pipeline.vae.decoder
    params = params_of(qwen_rank, {"image": PHOTO, "mask_image": PHOTO}, prompt="a", num_inference_steps=2)
    with (
        decoder.register_forward_hook(lambda *call: call[-1] * torch.nan),
        pytest.raises(RequestError, match="not finite"),
    ):
        qwen_rank.runner.run(params)


def test_the_steps_are_counted(qwen_rank):
    caller, seen = qwen_rank.runner.caller, set()
    with caller.dits[0].register_forward_hook(lambda *_: seen.add(caller.progress.fraction)):
        run(qwen_rank, num_inference_steps=4)
    assert seen == {0, 0.25, 0.5, 0.75}


def test_a_task_that_the_spec_leaves_out_is_refused(worker):
    assert refused_field(worker("flux", "text2image"), {"image": png(PHOTO)}) == "image"


def test_a_standard_pipeline_has_no_workflows(saved):
    with (
        pytest.raises(Failure, match=r"model\.workflows is for modular pipelines"),
        started(saved("flux"), model={"workflows": ["text2image"]}),
    ):
        pass


def test_another_scheduler_takes_the_place_of_the_saved_one(saved):
    folder = saved("modular-qwen-image")
    changes = {"use_dynamic_shifting": False, "shift": 7.0}
    pipeline = load_plain(folder)
    pipeline.update_components(
        scheduler=type(pipeline.scheduler).from_config(pipeline.scheduler.config, **changes)
    )
    with served(folder, model={"scheduler": {"config": changes}}) as qwen:
        assert levels_apart(qwen.result({}, **SMALL), plain(pipeline, PLAIN)) <= 1


@pytest.mark.exhaustive
def test_a_flag_whose_model_is_not_loaded_is_refused_with_the_fix(worker):
    assert "model.workflows lists use_pe" in worker("ernie-image").refusal({}, extra_params={"use_pe": True})


@pytest.mark.exhaustive
def test_a_listed_flag_runs_its_model(worker):
    ernie = worker("ernie-image", "use_pe")
    made = [ernie.result({}, extra_params={"use_pe": flag}, **SMALL) for flag in (False, True)]
    assert not np.array_equal(*made)


@pytest.mark.exhaustive
def test_a_controlnets_scale_is_refused_without_its_image(worker):
    extra = {"controlnet_conditioning_scale": 0.5}
    assert "without control_image" in worker("sdxl-controlnet").refusal({}, extra_params=extra, **SMALL)


@pytest.mark.exhaustive
def test_a_union_controlnet_needs_a_mode_only_with_its_image(worker):
    union, control = worker("sdxl-controlnet-union"), {"control_image": png(PHOTO)}
    assert warnings(union) == []
    assert refused_field(union, control) == "extra_params.control_mode"
    assert refused_field(union, control, extra_params={"control_mode": 99}) == "extra_params.control_mode"


@pytest.mark.exhaustive
def test_sdxl_reads_the_end_of_a_long_prompt(worker):
    made = [worker("sdxl").result({}, prompt="a cat " * 40 + end, **SMALL) for end in ("red", "blue")]
    assert not np.array_equal(*made)


def test_a_request_may_skip_an_upsampler_that_always_runs(worker):
    flux3 = worker("flux3")
    pipeline = load_plain(flux3.folder)
    blocks = pipeline.blocks
    del blocks.sub_blocks["prompt_upsampler"]
    without = blocks.init_pipeline()
    without.update_components(**{name: pipeline.components[name] for name in without.component_names})
    off = {"prompt_upsampling": False}
    assert levels_apart(flux3.result({}, extra_params=off, **SMALL), plain(without, PLAIN)) <= 1
    assert refused_field(flux3, extra_params=off | {"max_new_tokens": 9}) == "extra_params.max_new_tokens"


@pytest.mark.exhaustive
def test_an_upsampler_that_is_cut_short_is_the_requests_fault(worker):
    assert worker("p-h3-image").fallbacks == []
    assert refused_field(worker("p-h3-image"), extra_params={"max_new_tokens": 1}) == "prompt"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "modular-echo" else pytest.mark.exhaustive) for name in FAMILIES],
)
def test_a_cached_prompt_gives_the_same_output(name, saved):
    """Echo's encoding changes its tokenizer's padding_side, which a later block reads."""
    family = FAMILIES[name]
    files, fields = form_for(family, next(iter(family.workflows)))
    with served(saved(name), cache={"promptEmbeddings": True}) as cached:
        first, second = (cached.result(files, **fields) for _ in range(2))
    assert np.array_equal(getattr(first, "frames", first), getattr(second, "frames", second))


def with_entry(folder, copy, name, class_name):
    """A copy of a model, whose index names a component of diffusers that lies beside it."""
    index = shutil.copytree(folder, copy / "model") / "modular_model_index.json"
    place = {"type_hint": ["diffusers", class_name], "pretrained_model_name_or_path": ".", "subfolder": name}
    index.write_text(json.dumps(json.loads(index.read_text()) | {name: ["diffusers", class_name, place]}))
    return index.parent


def test_a_guider_that_the_index_names_is_used_with_the_requests_scale(saved, tmp_path):
    folder = with_entry(saved("modular-qwen-image"), tmp_path, "guider", "AdaptiveProjectedGuidance")
    (guider := diffusers.AdaptiveProjectedGuidance(guidance_scale=2.0, eta=0.1)).save_pretrained(
        folder / "guider"
    )
    pipeline = load_plain(saved("modular-qwen-image"))
    pipeline.update_components(guider=guider)
    with served(folder) as qwen:
        assert qwen.card()["tasks"]["generate"]["defaults"]["guidance_scale"] == 2.0
        assert (
            levels_apart(
                qwen.result({}, guidance_scale=6, **SMALL), plain(pipeline, PLAIN | {"guidance_scale": 6})
            )
            <= 1
        )


def test_a_scheduler_that_does_not_load_stops_the_start(saved, tmp_path):
    folder = shutil.copytree(saved("modular-qwen-image"), tmp_path / "model")
    (folder / "scheduler" / "scheduler_config.json").write_text("{")
    with pytest.raises(Failure, match="scheduler cannot be loaded"), started(folder):
        pass


@pytest.mark.exhaustive
def test_cosmos_serves_the_route_of_images_if_that_is_its_only_workflow(worker):
    cosmos, family = worker("cosmos3", "text2image"), FAMILIES["modular-cosmos3"]
    files, fields = form_for(family, "text2image")
    del fields["num_frames"]
    assert cosmos.card()["output"] == "image"
    assert (
        levels_apart(
            cosmos.result(files, **fields), plain(load_plain(cosmos.folder), family.workflows["text2image"])
        )
        <= 1
    )
