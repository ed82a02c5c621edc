"""Puts together a pipeline's capabilities: from its configs alone, or with what the warm-up has learnt."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from diffusion_worker.media.values import Size
from diffusion_worker.pipelines import request_settings
from diffusion_worker.pipelines.adapter import PipelineAdapter
from diffusion_worker.pipelines.argument_names import describe_inputs, describe_parameters
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.dimensions import Dimensions
from diffusion_worker.pipelines.geometry import Geometry
from diffusion_worker.pipelines.outputs import Output
from diffusion_worker.requests.capabilities import Parameter, PipelineCapabilities, Task

_LONGEST_VIDEO_SIDE = 16_384  # The H.264 encoder takes no longer one.


def without_weights(adapter: PipelineAdapter, pipeline: Any, dits: Sequence[Any]) -> PipelineCapabilities:
    """The capabilities of a pipeline that cannot run. Where only a run could tell, they allow the most."""
    dimensions = adapter.dimensions(pipeline, dits)
    capabilities = _from_configs(adapter, dimensions)
    if "width" not in adapter.parameters:  # Only a run shows how the output's size follows from the input's.
        return capabilities
    # A pipeline that assumes another VAE than it has makes a multiple of the size that it is asked for.
    assumed = dimensions.latent_scale
    actual = dimensions.vae_scale or assumed
    return replace(
        capabilities,
        size_step=math.ceil(dimensions.size_step * min(1, actual / assumed)),
        largest_side=dimensions.largest_side if actual == assumed else None,
    )


def after_warm_up(
    adapter: PipelineAdapter,
    dimensions: Dimensions,
    forms: Mapping[Task, CallForm],
    geometry: Geometry,
    video: bool,
    made: Output | None,
) -> PipelineCapabilities:
    """The capabilities of a warm pipeline. `made` is the warm-up's output, if any."""
    first = next(iter(forms.values()))
    pipeline, declared = first.pipeline, first.declared
    side = int(dimensions.largest_side / geometry.scale) if dimensions.largest_side else None
    if video:
        side = min(side or _LONGEST_VIDEO_SIDE, _LONGEST_VIDEO_SIDE)
    default_size = _default_size(declared, dimensions, geometry) if "width" in declared else None
    # The warm-up's size is a default only where nothing that a request gives can change it.
    sized_by_video = bool(first.inputs) and not first.takes_size
    only_size = geometry.only_size
    if not first.takes_size and not sized_by_video:
        only_size = made.size if made else None
    takes_soundtrack = any(taken.required and taken.is_soundtrack for taken in first.file_inputs().values())
    return replace(
        _from_configs(adapter, dimensions),
        video=video,
        tasks={task: describe_parameters(form.parameters()) for task, form in forms.items()},
        inputs={task: describe_inputs(form.file_inputs()) for task, form in forms.items()},
        size_step=geometry.size_step,
        frame_step=max((dimensions.fixed_frames or 0) - 1, dimensions.frame_step),
        min_frames=geometry.min_frames,
        default_size=only_size or (default_size and _within(default_size, side, geometry.size_step)),
        only_size=only_size,
        largest_side=side,
        chooses_size=geometry.chooses_size or sized_by_video,
        max_tokens=dimensions.max_tokens,
        never_guides=adapter.never_guides(pipeline, dimensions.dits),
        settings=request_settings.current(pipeline),
        classes=dimensions.classes,
        labels=dict(getattr(pipeline, "labels", {})),
        chooses_length=takes_soundtrack or getattr(pipeline, "duration_head", None) is not None,
        sound=takes_soundtrack or (made is not None and made.sound is not None),
        enlargement=1 if "width" in declared else float(1 / geometry.scale),
        trained_size=dimensions.trained_size,
    )


def _from_configs(adapter: PipelineAdapter, dimensions: Dimensions) -> PipelineCapabilities:
    """What holds with or without weights. It sets no bounds on the size."""
    # Beside true_cfg_scale, guidance_scale only feeds the DiT's guidance embedding, which may be absent.
    embeds_guidance = any(dit.config.get("guidance_embeds", True) for dit in dimensions.dits)
    return PipelineCapabilities(
        video=adapter.may_make_videos,
        tasks={"generate": describe_parameters(adapter.parameters)},
        inputs={},
        size_step=1,
        frame_step=dimensions.frame_step,
        min_frames=dimensions.min_frames,
        frame_rate=dimensions.frame_rate,
        most_frames=dimensions.most_frames,
        default_size=None,
        only_size=None,
        chooses_size=False,
        largest_side=None,
        max_tokens=None,
        ignores_guidance="true_cfg_scale" in adapter.parameters and not embeds_guidance,
        classes=0,
        labels={},
    )


def _within(size: Size, largest_side: int | None, step: int) -> Size:
    """The size, or the largest of about its shape that the model's table of positions reaches."""
    if not largest_side or max(size) <= largest_side:
        return size
    return Size(*(max(1, side * largest_side // max(size) // step) * step for side in size))


def _default_size(
    declared: Mapping[str, Parameter], dimensions: Dimensions, geometry: Geometry
) -> Size | None:
    sides = [declared[name].default for name in Size._fields]
    if not all(sides):
        sides = [dimensions.default_side] * 2
    return Size(*(math.floor(side / geometry.scale) for side in sides)) if all(sides) else None
