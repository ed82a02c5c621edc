"""Decodes a request's images and masks, and scales them once the output's size is known."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from diffusion_api.spec import Limits
from diffusion_worker.media import masks, scaling
from diffusion_worker.media.image_files import DecodedImage, count_pixels, read_image, read_mask
from diffusion_worker.media.values import Size
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.served_model import ModelTask
from diffusion_worker.requests.sizes import OutputSize
from diffusion_worker.requests.uploads import REFERENCE_OUTPUTS, Decoded, FileField, Uploads

_WHOLE_FILES = 4  # If a field has more files, they share the pixels that this many may keep.
_LARGEST_FILES = 8  # The files of one field may have as many pixels as this many of the largest.
_MASK_ROUNDING = 0.02  # A scaled copy's sides are whole numbers, so its shape differs by up to about this.
_REFERENCE_SLACK = 1.01  # Decoding leaves a large photo a row and a column more than its share.


def decode_images(uploads: Uploads, task: ModelTask) -> Decoded:
    """The value of each input that takes images. A hole in the main image adds `mask_image`."""
    images = {key: upload for key, upload in uploads.items() if upload.input.kind == "image"}
    if not images:
        return Decoded()
    for upload in images.values():  # So that a bad last file does not wait for all the others to be decoded.
        _check_headers(upload, task.limits)
    edit = Decoded()
    if (main := images.get("image")) and not _is_list(main, task):
        edit = _decode_edit(main, images.get("mask_image"), task)
    values, warnings = dict(edit.values), [*edit.warnings]
    for key, upload in images.items():
        if key in values:
            continue
        decoded = _decode_each(upload, task.limits, warnings)
        values[key] = decoded if _is_list(upload, task) else decoded[0]
        covered = edit.values.get("image") if upload.input.covers_main_image else None
        if covered and not all(scaling.same_shape(each.size, covered.size) for each in decoded):
            warnings.append(f"{upload.name} has another shape than the main image, and was stretched.")
    return Decoded(values, tuple(warnings))


def scale_images(images: Decoded, size: OutputSize, task: ModelTask) -> Decoded:
    """Scale the main image and its mask to the output, and the references down to their limit.

    A DiT attends to each patch of each reference at every step, so each costs as much as an output.
    """
    if not images.values:
        return images
    values, warnings = dict(images.values), [*images.warnings]
    if size.value and isinstance(main := values.get("image"), Image):
        capabilities, declared = task.capabilities, task.parameters
        # If the output does not cover the image, that is a reference, which may have any shape.
        is_covered = (
            capabilities.video or "mask_image" in values or "strength" in declared or "width" not in declared
        )
        is_stretched = not scaling.same_shape(size.value, main.size)
        if is_covered and is_stretched:
            can_keep = size.source == "request" and not capabilities.only_size
            advice = " Leave size out to keep its shape." if can_keep else ""
            warnings.append(f"The image was stretched to {size.value}.{advice}")
        # A video pipeline scales its first frame itself, and may show an encoder the frame as it was.
        scales_itself = capabilities.video and "width" in declared
        if not scales_itself and (is_covered or not (size.is_fixed or is_stretched)):
            values |= _scale_edit(values, Size(*(round(s / capabilities.enlargement) for s in size.value)))
    for key in (key for key, taken in task.inputs.items() if taken.takes_references and key in values):
        is_list = isinstance(values[key], list)
        references = values[key] if is_list else [values[key]]
        references = _within_limit(references, task.inputs[key].argument, task.limits, warnings)
        values[key] = references if is_list else references[0]
    return Decoded(values, tuple(warnings))


def decode_references(upload: FileField, task: ModelTask, warnings: list[str]) -> list[Image]:
    """The images of a field that also takes other files, within the limit for references."""
    _check_headers(upload, task.limits)
    return _within_limit(_decode_each(upload, task.limits, warnings), upload.name, task.limits, warnings)


def _decode_each(upload: FileField, limits: Limits, warnings: list[str]) -> list[Image]:
    decoded = []
    for file in upload.files:
        if upload.input.is_mask:
            image = read_mask(file, upload.name, limits)
        else:
            image = read_image(file, upload.name, limits, min(1, _WHOLE_FILES / len(upload.files)))
        if masks.transparent_part(image.alpha):
            warnings.append(f"{upload.name} has transparent parts, which were read as white.")
        decoded.append(image.pixels)
    return decoded


def _within_limit(references: list[Image], field: str, limits: Limits, warnings: list[str]) -> list[Image]:
    most = limits.max_reference_pixels or REFERENCE_OUTPUTS * limits.max_pixels
    if sum(math.prod(image.size) for image in references) <= most * _REFERENCE_SLACK:
        return references
    limit = f"this deployment's limit of {most} pixels for all references together"
    warnings.append(f"{field} was scaled down to {limit}.")
    return scaling.shrink_to_total_area(references, most)


def _check_headers(upload: FileField, limits: Limits) -> None:
    pixels = sum(count_pixels(file, upload.name, limits) for file in upload.files)
    if pixels > (most := _LARGEST_FILES * limits.max_upload_pixels):
        limit = f"this deployment's limit of {most}"
        raise refuse(upload.name, f"has {pixels} pixels in all, above {limit}. Scale the files down.")


def _is_list(upload: FileField, task: ModelTask) -> bool:
    """A video model takes even one reference as a list, which tells it apart from a first frame."""
    return len(upload.files) > 1 or (task.capabilities.video and upload.input.most > 1)


def _decode_edit(main: FileField, mask: FileField | None, task: ModelTask) -> Decoded:
    """The main image with its mask: the uploaded one, or else the hole in the image, if it has one."""
    image = read_image(main.files[0], main.name, task.limits)
    values, tasks = {"image": image.pixels}, task.capabilities.tasks
    if mask:
        return Decoded(values | {"mask_image": _decode_mask(mask, image, task.limits)})
    if not (transparent := masks.transparent_part(image.alpha)):
        return Decoded(values)
    if task.capabilities.video or "inpaint" not in tasks:
        return Decoded(values, ("The image has transparent parts, which were read as white.",))
    if "edit" in tasks and masks.is_background(transparent):
        advice = "To repaint only the background, send the same file as mask too."
        return Decoded(
            values, (f"The image has a transparent background, which was read as white. {advice}",)
        )
    return Decoded(values | {"mask_image": transparent})


def _decode_mask(upload: FileField, image: DecodedImage, limits: Limits) -> Image:
    mask = read_mask(upload.files[0], "mask", limits)
    if not scaling.same_shape(mask.size, image.size, _MASK_ROUNDING):
        sizes = f"is {mask.size}, and image is {image.size} when upright"
        raise refuse("mask", f"{sizes}. Send a mask of that size, or a scaled copy of one.")
    return mask.pixels


def _scale_edit(values: Mapping[str, Any], size: Size) -> dict[str, Image]:
    """The image and its mask at one size. Most pipelines would do the same, but a few fail without it."""
    keys = [key for key in ("image", "mask_image") if isinstance(values.get(key), Image)]
    scaled = {key: scaling.resize(values[key], size) for key in keys}
    if "mask_image" in scaled and masks.is_empty(scaled["mask_image"]):
        raise refuse("mask", f"selects nothing once it is scaled to {size}. Select a larger area.")
    return scaled
