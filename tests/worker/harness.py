"""Starts a pipeline as a rank does, in this process, and runs plain diffusers to compare with."""

import io
from contextlib import contextmanager
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

from diffusion_api.report import Report
from diffusion_api.spec import Serving, WorkerSpec
from diffusion_api.validation import validate_spec
from diffusion_worker.config import WorkerConfig
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.rank.startup import RankWorker
from diffusion_worker.requests.builder import build_request, check_request
from diffusion_worker.requests.params import LoraChoice, RequestParams
from diffusion_worker.requests.schemas import ImageRequest, Submission, VideoRequest
from diffusion_worker.requests.served_model import ServedModel
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from tests import modular_zoo
from tests.zoo import FAMILIES, PICTURE

BOTH = {"mode": "layer", "components": ["dit", "text_encoder"]}
TOLERANCE = 1e-4  # Between our pixels and those of plain diffusers, from 0 to 1.
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8))


def arguments_of(family):
    return (FAMILIES | modular_zoo.FAMILIES)[family].arguments | (
        {"image": PHOTO} if family == "wan-i2v" else {}
    )


def spec_for(folder, accelerator="emulated", model=None, **fields):
    raw = {
        "model": {"uri": f"file://{folder}"} | (model or {}),
        "accelerator": {"type": accelerator} if isinstance(accelerator, str) else accelerator,
    } | fields
    return validate_spec(raw, WorkerSpec).require()


def config_for(folder, accelerator="emulated", **fields):
    return WorkerConfig.resolve(spec_for(folder, accelerator, **fields))


@contextmanager
def started(folder, accelerator="emulated", platform=None, claims=None, cache_folder=None, **fields):
    """It compiles only if the test says so. `compile=None` leaves the choice to the rank."""
    config = config_for(folder, accelerator, **{"compile": False} | fields)
    rank_worker = RankWorker(config, platform or open_platform(config.accelerator))
    files = fetcher.fetch(config.model, Folders(claims or folder, folder), lambda _: None)
    rank_worker.start(files, cache=cache_folder)
    try:
        # A rank's changes to its report are not validated, and the operator drops one that it cannot read.
        Report.model_validate_json(rank_worker.report().to_json())
        yield rank_worker
    finally:
        rank_worker.close()


def stack(lora):
    """A request's LoRAs, from None, one name and scale, or a list of those."""
    return tuple(LoraChoice(*each) for each in (lora if isinstance(lora, list) else [lora]) if each)


def generate(rank_worker, arguments=PICTURE, seed=7, lora=None):
    """The worker's output before it is rounded to bytes."""
    return rank_worker.runner.run_unchecked(params_for(arguments, seed, lora))


def params_for(arguments, seed, lora):
    task = "edit" if {"image", "control_image"} & set(arguments) else "generate"
    return RequestParams(task, arguments, seed, stack(lora))


def built(capabilities, images=None, serving=None, **fields):
    """The request that the server builds from some fields, and from images under the keys of their inputs."""
    body = (VideoRequest if capabilities.video else ImageRequest)(**{"seed": 7} | fields)
    files = {
        "mask" if key == "mask_image" else key: [_png_file(image)] for key, image in (images or {}).items()
    }
    model = ServedModel("toy", (), (), Serving.model_validate(serving or {}), capabilities)
    return build_request(check_request(Submission(body, files), model))


def params_of(rank_worker, images=None, warnings=None, **fields):
    """The params that the server makes of a request's fields. Its warnings are added to `warnings`."""
    request = built(rank_worker.capabilities, images, **fields)
    if warnings is not None:
        warnings += request.warnings
    return request.params


def _png_file(image):
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    file.seek(0)
    return file


def load_plain(folder, device="cpu", **options):
    if Path(folder, "modular_model_index.json").exists() and not Path(folder, "model_index.json").exists():
        return modular_zoo.load_plain(folder, device, **options)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def plain(pipeline, arguments=PICTURE, seed=7):
    if isinstance(pipeline, diffusers.ModularPipeline):
        return modular_zoo.plain(pipeline, arguments, seed)
    output = pipeline(**arguments, generator=torch.Generator("cpu").manual_seed(seed), output_type="np")[0]
    return output.reshape(-1, *output.shape[-3:])


def difference(ours, theirs):
    assert ours.shape == theirs.shape
    assert theirs.std() > 0.01, "a flat picture would match anything"
    return float(np.abs(ours - theirs).max())


def component(rank_worker, name):
    return next(entry for entry in rank_worker.report().components if entry.name == name)


def reasons(rank_worker):
    return [(finding.reason, finding.component) for finding in rank_worker.report().fallback_reasons]
