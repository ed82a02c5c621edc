"""Requests to the real app get a known model's settings, and `/v1/models` and `plan` say where from."""

import json
import math
import shutil
import struct
from dataclasses import replace

import diffusers as d
import pytest
import torch

from diffusion_worker.pipelines.facts import recognition
from diffusion_worker.pipelines.facts.known_models import KNOWN_MODELS
from tests import zoo
from tests.cli.planning import planned, run
from tests.worker.harness import load_plain, plain, started
from tests.worker.in_process import described, noise, png, served

pytestmark = pytest.mark.slow
SMALL = {"size": "32x32"}


@pytest.fixture
def known_as(monkeypatch):
    """Makes a row the whole table, and lets it match a tiny model. `changes` make its shape tiny too."""

    def only(name, **changes):
        row = next(row for row in KNOWN_MODELS if row.name == name)
        row = replace(row, dit={}, named=None, scheduler={}, settings=replace(row.settings, **changes))
        monkeypatch.setattr(recognition, "KNOWN_MODELS", (row,))

    return only


def image(model, **fields):
    reply = model.http.post("/v1/images/generations", json={"prompt": zoo.PROMPT, "seed": 7} | fields)
    assert reply.status_code == 200, reply.text
    return model.made


def as_plain(made, pipeline, **arguments):
    expected = plain(pipeline, {"prompt": zoo.PROMPT, "width": 32, "height": 32} | arguments)
    return abs(made - expected * 255).max() <= 0.6


def defaults(model, task="generate"):
    entry = model.card()["tasks"][task]
    return {name: (value, entry["default_sources"][name]) for name, value in entry["defaults"].items()}


def test_z_image_turbo_runs_eight_unguided_steps_unless_the_request_says_otherwise(saved, known_as):
    known_as("Z-Image-Turbo")
    theirs = load_plain(saved("z-image"))
    with served(saved("z-image")) as model:
        assert as_plain(image(model, **SMALL), theirs, num_inference_steps=8, guidance_scale=0)
        own = {"num_inference_steps": 2, "guidance_scale": 3}
        assert as_plain(image(model, **SMALL, **own), theirs, **own)
        assert model.card()["known_model"] == {"name": "Z-Image-Turbo", "by": "configs"}


def test_the_card_names_the_source_of_each_default(saved, known_as):
    known_as("Z-Image-Turbo")
    with served(saved("z-image"), serving={"defaults": {"steps": 3}}) as model:
        assert defaults(model) == {
            "num_inference_steps": (3, "serving.defaults"),
            "guidance_scale": (0, "model"),
        }
        assert defaults(model, "edit")["guidance_scale"] == (0, "model")


@pytest.mark.parametrize(
    ("given", "fields", "arguments"),
    [
        ({}, {}, {"true_cfg_scale": 4, "negative_prompt": " "}),
        ({}, {"negative_prompt": "fog"}, {"true_cfg_scale": 4, "negative_prompt": "fog"}),
        ({}, {"true_cfg_scale": 9}, {"true_cfg_scale": 9, "negative_prompt": " "}),
        ({}, {"guidance_scale": 1}, {}),
        ({"guidance": 9}, {}, {"true_cfg_scale": 9, "negative_prompt": " "}),
        ({"guidance": 1}, {}, {}),
        ({"steps": 4}, {}, {}),
    ],
)
def test_qwen_image_is_guided_by_true_cfg(given, fields, arguments, saved, known_as):
    known_as("Qwen-Image")
    with served(saved("qwen-image"), serving={"defaults": given}) as model:
        made = image(model, num_inference_steps=2, **SMALL, **fields)
    theirs = load_plain(saved("qwen-image"))
    assert as_plain(made, theirs, num_inference_steps=2, **arguments)
    other = {} if arguments else {"negative_prompt": " "}
    assert not as_plain(made, theirs, num_inference_steps=2, **other)


def test_the_second_expert_has_its_own_guidance_until_the_first_is_set(saved, known_as):
    known_as("Wan 2.2 A14B text-to-video")
    theirs, shape = load_plain(saved("wan22")), {"num_frames": 5, "num_inference_steps": 4}
    with served(saved("wan22")) as model:
        made = model.result({}, **SMALL, **shape)
        assert as_plain(made, theirs, guidance_scale=4, guidance_scale_2=3, **shape)
        made = model.result({}, guidance_scale=9, **SMALL, **shape)
        assert as_plain(made, theirs, guidance_scale=9, **shape)


def test_a_video_has_the_rows_size_length_and_rate(saved, known_as):
    known_as("Wan 2.2 5B", size="48x32", frames=9)
    with served(saved("wan21")) as model:
        assert described(model.post({}).content) == (48, 32, 9, 24)
        assert described(model.post({}, num_frames=5, fps=10, **SMALL).content) == (32, 32, 5, 10)


def test_a_value_above_the_limits_is_left_to_the_pipeline(saved, known_as):
    known_as("Wan 2.2 5B")
    with served(saved("wan21"), serving={"limits": {"maxPixels": 832 * 480, "maxFrames": 81}}) as model:
        found = defaults(model)
    assert [found[name] for name in ("size", "num_frames", "fps")] == [
        ("832x480", "pipeline"),
        (81, "pipeline"),
        (24, "model"),
    ]


@pytest.mark.parametrize(
    ("family", "row", "made"),
    [
        ("modular-pan2", "PAN2", (9, 32, 64, 3)),
        pytest.param(
            "modular-cosmos3-distilled", "Cosmos 3, distilled", (9, 48, 80, 3), marks=pytest.mark.exhaustive
        ),
        pytest.param("modular-p-h3-image", "P-H3-Image", (1, 64, 64, 3), marks=pytest.mark.exhaustive),
    ],
)
def test_a_value_is_cut_to_the_limits_if_the_pipelines_own_is_no_smaller(family, row, made, saved, known_as):
    known_as(row)
    with served(saved(family), serving={"limits": {"maxPixels": 64 * 64, "maxFrames": 10}}) as model:
        assert model.result({}, negative_prompt="blur").shape == made


@pytest.mark.exhaustive
def test_helios_distilled_gets_its_few_steps_and_no_guidance(saved, known_as):
    known_as("Helios-Distilled")
    folder, shape = saved("modular-helios-distilled"), {"width": 64, "height": 64, "num_frames": 33}
    with served(folder) as model:
        made = model.result({}, num_inference_steps=None, **shape)
    few = {"pyramid_num_inference_steps_list": [2, 2, 2], "guidance_scale": 1.0}
    assert as_plain(made, load_plain(folder), **shape, **few)


def test_an_edit_keeps_its_images_size_and_at_least_one_step(saved, known_as):
    known_as("SDXL-Turbo")
    photo = noise(1, (48, 32))
    with served(saved("sdxl")) as model:
        made = model.result({"image": png(photo)}, num_inference_steps=None)
        assert "less than one" in model.refusal({"image": png(photo)}, num_inference_steps=1)
    theirs = d.StableDiffusionXLImg2ImgPipeline.from_pipe(load_plain(saved("sdxl")))
    theirs.scheduler = type(theirs.scheduler).from_config(
        theirs.scheduler.config, timestep_spacing="trailing"
    )
    arguments = {"prompt": zoo.PROMPT, "image": photo, "num_inference_steps": 4, "guidance_scale": 0}
    assert abs(made - plain(theirs, arguments) * 255).max() <= 0.6


@pytest.mark.parametrize("auto", [False, True])
def test_a_size_that_does_not_fit_the_memory_is_left_to_the_pipeline(auto, saved, known_as):
    def measured(budget):
        fields = {"offload": {"mode": "auto"}} if auto else {}
        accelerator = {"type": "emulated", "memoryBudget": budget}
        with started(saved("sdxl"), accelerator, fallbackPolicy="Fail", **fields) as rank_worker:
            fallbacks.append([finding.reason for finding in rank_worker.report().fallback_reasons])
            return rank_worker.report().budget, rank_worker.capabilities.known

    fallbacks = []
    usual, _ = measured(2**30)
    known_as("SDXL-Turbo", size="128x128")
    large, _ = measured(2**30)
    assert usual.max_pixels < large.max_pixels == 128 * 128
    tight, known = measured(large.peak_bytes - (large.activation_bytes - usual.activation_bytes) // 2)
    assert (tight.max_pixels, known.settings.size, known.settings.steps) == (usual.max_pixels, None, 1)
    assert fallbacks == [[], [], ["DefaultSizeReduced"]]


def test_plan_recognises_schnell_from_headers_of_its_real_shapes(saved, tmp_path):
    folder = shutil.copytree(saved("flux"), tmp_path / "renamed")
    with torch.device("meta"):
        schnell = d.FluxTransformer2DModel()
    schnell.save_config(folder / "transformer")
    header, end = {}, 0
    for name, tensor in schnell.state_dict().items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "transformer/diffusion_pytorch_model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)  # A sparse file, which takes no room.
    report = planned(folder, serving={"defaults": {"size": "512x512"}})
    assert report["defaults"]["num_inference_steps"] == 4
    sources = [report["defaultSources"][name] for name in ("num_inference_steps", "size", "guidance_scale")]
    assert sources == ["model", "serving.defaults", "pipeline"]
    assert "Model:   FLUX.1 schnell, recognised by its configs" in run(folder).stdout
