"""Chooses the size that a request generates.

The first of these decides: the request's own size, the shape of its first video, the shape of its first
image, and the default.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import Literal, NamedTuple

from PIL.Image import Image

from diffusion_api.spec import Limits
from diffusion_worker.media.scaling import same_shape, stretch
from diffusion_worker.media.values import Size
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import PipelineCapabilities
from diffusion_worker.requests.checks import check_limit, check_size, passes
from diffusion_worker.requests.fields import Fields, check_output_size
from diffusion_worker.requests.length import FirstVideo
from diffusion_worker.requests.served_model import ModelTask
from diffusion_worker.requests.uploads import Decoded

_USUAL_SIZE = Size(1024, 1024)  # For a model that says nothing of its size.
SizeSource = Literal["request", "video", "image", "default"]


class OutputSize(NamedTuple):
    """The size of a request's output, and what decided it."""

    value: Size | None  # None leaves it to the pipeline.
    source: SizeSource
    arguments: Mapping[str, int]

    @property
    def is_fixed(self) -> bool:
        """Whether the pipeline must make exactly this size, whatever the request's images are."""
        return self.source in ("request", "video")


def choose_size(fields: Fields, images: Decoded, video: FirstVideo | None) -> OutputSize:
    task, capabilities = fields.task, fields.task.capabilities
    size, source = _size_and_source(fields, images, video)
    if size is None:
        check_limit("size", math.prod(capabilities.default_size or (0,)), task.limits.max_pixels)
        return OutputSize(None, source, {})
    if source != "request":  # That has been checked with the other fields.
        check_output_size(size, fields.body, task)
    if "width" in task.parameters or source == "video":
        is_passed = True
    elif isinstance(images.values.get("image"), Image):  # The pipeline goes by its image, or chooses a size.
        is_passed = source == "request"
    else:
        is_passed = bool(images.values or video)
    return OutputSize(size, source, size._asdict() if is_passed else {})


def fit(shape: Size, area: int, limits: Limits, capabilities: PipelineCapabilities) -> Size:
    """A size that the model can make, which is close to the shape and to the area."""
    step, longest = capabilities.size_step, capabilities.largest_side or math.inf
    area = min(area, limits.max_pixels)
    # The last bound is for a shape so thin that its short side is less than one step.
    scale = min(math.sqrt(area / math.prod(shape)), longest / max(shape), area / step / max(shape))
    exact = [side * scale for side in shape]
    sides = [{max(1, rounded(side / step)) * step for rounded in (math.floor, math.ceil)} for side in exact]
    sizes = sorted(Size(*size) for size in product(*sides))

    def error(size: Size) -> float:  # A wrong shape shows more than a wrong area.
        return 4 * stretch(size, shape) + abs(math.log(math.prod(size) / math.prod(exact)))

    possible = (size for size in sizes if passes(check_size, size, limits, capabilities))
    return min(possible, key=error, default=sizes[0])


def _size_and_source(
    fields: Fields, images: Decoded, video: FirstVideo | None
) -> tuple[Size | None, SizeSource]:
    task, capabilities = fields.task, fields.task.capabilities
    if fields.size:
        return fields.size, "request"
    if video and video.shape and not capabilities.chooses_size:
        area = math.prod(capabilities.trained_size or video.shape)
        return _for_shape(video.shape, task) or fit(video.shape, area, task.limits, capabilities), "video"
    if (shape := _image_shape(images, task)) and (size := _for_shape(shape, task)):
        return size, "image"
    return _default_size(task), "default"


def _image_shape(images: Decoded, task: ModelTask) -> Size | None:
    """The shape of the main image, or else of one such as a control image."""
    priorities = {key: rank for key in images.values if (rank := task.inputs[key].shape_priority) is not None}
    if not priorities:
        return None
    value = images.values[min(priorities, key=priorities.__getitem__)]
    return Size(*(value[0] if isinstance(value, list) else value).size)


def _for_shape(shape: Size, task: ModelTask) -> Size | None:
    """The size that suits an upload of this shape. None leaves it to the pipeline."""
    capabilities, limits = task.capabilities, task.limits
    if capabilities.only_size or capabilities.chooses_size:
        return capabilities.only_size
    default: Size | None = task.defaults["size"].value if "size" in task.defaults else None
    if capabilities.video and (default or "width" in task.parameters):
        if not default or (same_shape(shape, default) and passes(check_size, default, limits, capabilities)):
            return default
        return fit(shape, math.prod(default), limits, capabilities)
    own = Size(*(round(side * capabilities.enlargement) for side in shape))
    if passes(check_size, own, limits, capabilities):
        return own
    if capabilities.enlargement <= 1:
        area = math.prod(default or capabilities.trained_size or _USUAL_SIZE)
        return fit(shape, area, limits, capabilities)
    if math.prod(own) > limits.max_pixels:  # An upscaler that first shrank its image would do nothing useful.
        most = int(limits.max_pixels / capabilities.enlargement**2)
        reason = f"is too large to enlarge {capabilities.enlargement:g} times within this deployment's limit"
        raise refuse("image", f"{reason}. Send one of at most {most} pixels, or set size.")
    return fit(shape, math.prod(own), limits, capabilities)


def _default_size(task: ModelTask) -> Size | None:
    """The size to pass for a request that gives none. None if the pipeline's own default will do."""
    capabilities, default = task.capabilities, task.defaults.get("size")
    if capabilities.only_size and "width" in task.parameters:
        return capabilities.only_size
    if default and default.must_be_passed:
        return Size(*default.value)
    own, longest = capabilities.default_size, capabilities.largest_side
    # It may have been cut to the model's table of positions, unlike the pipeline's default.
    return own if own and longest and max(own) + capabilities.size_step > longest else None
