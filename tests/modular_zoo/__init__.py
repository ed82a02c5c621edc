"""Tiny modular pipelines of real diffusers classes with random weights, built offline.

Each stack has more blocks than the ring has slots. The fixture `saved` gives the folder of a family.
"""

import diffusers
import numpy as np
import torch

from tests import zoo
from tests.modular_zoo import h3_images, images, sound, videos
from tests.modular_zoo.family import Family

FAMILIES = images.FAMILIES | h3_images.FAMILIES | videos.FAMILIES | sound.FAMILIES


def make(family: Family):
    def build():
        pipeline = getattr(diffusers, family.pipeline)()
        pipeline.update_components(**family.build())
        return pipeline

    return zoo.make(build, family.keep)


def save(family: Family, folder):
    make(family).save_pretrained(str(folder))


def load_plain(folder, device="cpu", **options):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
    specs = {name: pipeline.get_component_spec(name) for name in pipeline.pretrained_component_names}
    # `load_components` would only log a failure.
    loaded = {
        name: spec.load(**options) for name, spec in specs.items() if spec.pretrained_model_name_or_path
    }
    pipeline.update_components(**loaded)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def call_plain(pipeline, arguments, seed=7):
    """The state after a call. `guidance_scale` goes to the guider, if no block takes it as an input."""
    arguments, inputs = dict(arguments), pipeline.default_call_parameters
    own = {name: part for name, part in pipeline.components.items() if name.startswith("guider")}
    scales = {name: name.replace("guider", "guidance_scale") for name in own}
    if "guider_2" in own and "guidance_scale" in arguments:  # As in the standard pipeline of two experts.
        arguments.setdefault("guidance_scale_2", arguments["guidance_scale"])
    pipeline.update_components(
        **{
            name: own[name].new(guidance_scale=arguments.pop(scale), enabled=True)
            for name, scale in scales.items()
            if scale in arguments and scale not in inputs
        }
    )
    assert arguments.keys() <= inputs.keys(), "diffusers would ignore an argument"
    try:
        return pipeline(
            **{"output_type": "np"} | arguments, generator=torch.Generator("cpu").manual_seed(seed)
        )
    finally:
        pipeline.update_components(**own)


def plain(pipeline, arguments, seed=7):
    """The images or the frames, as (count, height, width, channels), from 0 to 1."""
    state = call_plain(pipeline, arguments, seed)
    output = np.asarray(state.get("images" if state.get("videos") is None else "videos"))
    return output.reshape(-1, *output.shape[-3:]) / (255 if output.dtype == np.uint8 else 1)
