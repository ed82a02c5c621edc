"""What an argument of a pipeline takes, read from its type annotation, its default and its name."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from enum import Enum
from types import UnionType
from typing import Any

import torch

from diffusion_api.reasons import Failure, Reason
from diffusion_api.record import clip
from diffusion_api.validation import suggest
from diffusion_worker.media.values import SoundFormat
from diffusion_worker.pipelines.facts.pipeline_classes import TAKE_SEVERAL
from diffusion_worker.pipelines.media_inputs import REFERENCE_FIELDS, MediaInput, reference_classes
from diffusion_worker.requests.capabilities import MediaKind, Parameter
from diffusion_worker.weights import libraries

_PLAIN = (bool, int, float, str)
_MEDIA_NAME = re.compile("(^|_)(image|video|mask|frames)s?($|_)")
# These names mention an image, but they hold something computed from one, or need an IP-Adapter, which is
# never loaded.
_NOT_MEDIA = re.compile("embed|latent|attention|ip_adapter|_ids$|_grid|_scale$|_tiles$|_keep$")
# A pipeline with one of these continues its `video`, or places it within a longer one.
_CONTINUING = {"image", "video_latents", "overlap_history", "history_sizes", "condition_video_keep"}
_SET_BY_THE_WORKER = re.compile("generator|output_type|return_dict|callback.*")


@dataclasses.dataclass(frozen=True)
class Waveform:
    """The annotation of an argument that takes sound, which diffusers has no type for."""

    rate: int | None = None  # None stands for the rate of the pipeline's audio VAE.
    is_mono: bool = False
    several: bool = False


def parameter(declared: inspect.Parameter) -> Parameter:
    default = declared.default if type(declared.default) in _PLAIN else None
    kinds = frozenset(kinds_of(declared.annotation) or kinds_of(type(default)))
    # A bare `list` annotation names no item type, so take it from the default's items.
    if declared.annotation is list and isinstance(declared.default, list):
        kinds = frozenset(f"list[{type(n).__name__}]" for n in declared.default if type(n) in (int, float))
    fields = {}
    if condition_class := _condition_class(declared.annotation):
        kinds, fields = frozenset({"list[object]"}), _plain_fields(condition_class)
    elif isinstance(declared.default, dict):
        fields = {key: Parameter(frozenset(kinds_of(type(n)))) for key, n in declared.default.items()}
    required = declared.default is declared.empty
    return Parameter(kinds, default, required, fields, None, *_as_tuple(declared.annotation))


def takes_media(declared: inspect.Parameter) -> bool:
    if isinstance(declared.annotation, Waveform) or _reference_base(declared.annotation):
        return True
    if declared.name == "prompt" or _NOT_MEDIA.search(declared.name):
        return False
    named = (
        _MEDIA_NAME.search(declared.name)
        and not kinds_of(declared.annotation)
        and declared.default in (None, declared.empty)
    )
    return bool(named or "PIL" in str(declared.annotation) or _condition_class(declared.annotation))


def media_input(pipeline_class: type, declared: inspect.Parameter, others: Set[str]) -> MediaInput:
    """`others` are the names of all of the pipeline's arguments."""
    name = declared.name
    members = [member for member in _members(declared.annotation) if member is not type(None)]
    is_list = [typing.get_origin(member) is list for member in members]
    condition_class = _condition_class(declared.annotation)
    is_video = re.search("video|frames|^controls$", name) or (name == "mask" and "video" in others)
    kind: MediaKind = "condition" if condition_class else "video" if is_video else "image"
    listed = any(TAKE_SEVERAL.fullmatch(f"{base.__name__}.{name}") for base in pipeline_class.__mro__)
    several = bool(condition_class) or name.endswith("images") or listed
    partial = (name == "video" and others & _CONTINUING) or "controlnet_frame_indices" in others
    return MediaInput(
        name=name,
        kind=kind,
        is_mask="mask" in name,
        required=declared.default is declared.empty,
        # Beside frame_index, a list of frames would be read as that many videos.
        list_only="frame_index" in others if kind == "video" else several or all(is_list),
        several=several,
        aligned=kind == "video" and not partial,
        tensor_only=members == [torch.FloatTensor] and "num_frames" in others,
        condition_class=condition_class,
    )


def sound_input(declared: inspect.Parameter, own_rate: int) -> MediaInput | None:
    """The input, if it takes audio or references. `own_rate` is that of the pipeline's audio VAE."""
    base = _reference_base(declared.annotation)
    if not isinstance(waveform := Waveform(several=True) if base else declared.annotation, Waveform):
        return None
    return MediaInput(
        name=declared.name,
        kind="reference" if base else "audio",
        is_mask=False,
        required=declared.default is declared.empty,
        list_only=waveform.several,
        several=waveform.several,
        aligned=False,
        tensor_only=False,
        condition_class=base,
        sound=SoundFormat(waveform.rate or own_rate, waveform.is_mono),
    )


def check_warm_up_params(
    pipeline: str, names: Collection[str], media: Iterable[MediaInput], params: Mapping[str, Any]
) -> None:
    """Refuse a name in `serving.warmup.params` that a spec cannot set. `names` are all that a call takes."""
    files = {each.name for each in media}
    allowed = [name for name in names if name not in files and not _SET_BY_THE_WORKER.fullmatch(name)]
    for name in (name for name in params if name not in allowed):
        why = (
            "is set by the worker. Remove it."
            if name in names
            else f"is no argument of {pipeline}. {suggest(name, allowed)}"
        )
        raise Failure(Reason.INVALID_DEFAULT, f"serving.warmup.params.{clip(name, 64)} {why}")


def model_classes(annotation: object) -> Iterator[type]:
    if isinstance(annotation, type) and libraries.library_of(annotation):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from model_classes(inner)


def kinds_of(annotation: object) -> set[str]:
    """The names of the plain types that an annotation allows, such as "int" or "list[float]"."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return {kind for member in members for kind in kinds_of(member)}
    if origin is typing.Literal:
        return {kind for member in members for kind in kinds_of(type(member))}
    if origin in (list, tuple, Iterable) and members:
        return {f"list[{kind}]" for kind in kinds_of(members[0]) & {"int", "float", "str", "object"}}
    if dict in (origin, annotation):
        return {"object"}
    if isinstance(annotation, type) and issubclass(annotation, Enum) and issubclass(annotation, str):
        return {"str"}
    return {kind.__name__ for kind in _PLAIN if annotation is kind}


def _as_tuple(annotation: object) -> tuple[bool, int | None]:
    """Whether an annotation takes a tuple and no list, and the number of items if it gives one."""
    members = {typing.get_origin(member): typing.get_args(member) for member in _members(annotation)}
    if tuple not in members or list in members:
        return False, None
    items = members[tuple]  # diffusers also writes tuple[int] for any number of them.
    return True, len(items) if len(items) > 1 and ... not in items else None


def _condition_class(annotation: object) -> Any:
    """The dataclass in an annotation that holds images with their settings, such as LTXVideoCondition."""
    classes = (member for member in _members(annotation) if dataclasses.is_dataclass(member))
    return next((c for c in classes if {"frames", "image"} & set(typing.get_type_hints(c))), None)


def _reference_base(annotation: object) -> Any:
    """The item type of a list, if it has subclasses that hold an image, a video and a sound."""
    base = next(iter(typing.get_args(annotation)), None) if typing.get_origin(annotation) is list else None
    is_base = isinstance(base, type) and dataclasses.is_dataclass(base)
    return base if is_base and reference_classes(base).keys() >= set(REFERENCE_FIELDS) else None


def _plain_fields(condition_class: Any) -> dict[str, Parameter]:
    kinds = {name: kinds_of(hint) for name, hint in typing.get_type_hints(condition_class).items()}
    return {name: Parameter(frozenset(plain)) for name, plain in kinds.items() if plain}


def _members(annotation: object) -> tuple[object, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)
