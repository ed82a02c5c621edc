"""Reads what a pipeline can be asked from its signature and configs."""

import inspect
import typing
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any

import diffusers

from diffusion_worker.runtime.messages import Abilities, Parameter, Task

ALIASES = {"video_length": "num_frames"}  # What some pipelines call an argument, and what the rest do.
_PLAIN = (bool, int, float, str)
_TOKEN_PADDING = 32


def parameters(pipeline: Any) -> dict[str, Parameter]:
    found = {}
    for name, declared in inspect.signature(pipeline.__call__).parameters.items():
        if declared.kind not in (declared.VAR_KEYWORD, declared.VAR_POSITIONAL):
            default = declared.default if type(declared.default) in _PLAIN else None
            annotation = declared.annotation
            if isinstance(annotation, str):
                annotation = _evaluate(annotation, pipeline)
            found[ALIASES.get(name, name)] = Parameter(
                frozenset(_kinds(annotation) or _kinds(type(default))), default
            )
    return found


def spelled_for(pipeline: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    declared = inspect.signature(pipeline.__call__).parameters
    theirs = {ours: name for name, ours in ALIASES.items() if name in declared}
    spelled = {theirs.get(name, name): value for name, value in arguments.items()}
    if "max_area" in declared and "width" in arguments:  # Such a pipeline scales any size to that area.
        spelled.setdefault("max_area", arguments["width"] * arguments["height"])
    return spelled


def _evaluate(annotation: str, pipeline: Any) -> object:
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, inspect.unwrap(pipeline.__call__).__globals__)["value"]
    except (NameError, TypeError):
        return None


def _kinds(annotation: object) -> set[str]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return {kind for member in members for kind in _kinds(member)}
    if origin is typing.Literal:
        return {kind for member in members for kind in _kinds(type(member))}
    if origin in (list, tuple) and members:
        return {f"list[{kind}]" for kind in _kinds(members[0]) & {"int", "float"}}
    return {kind.__name__ for kind in _PLAIN if annotation is kind}


def siblings(pipeline: Any) -> dict[Task, Any]:
    """Pipelines that start from an image and share this one's components."""
    # By name: diffusers' own table of them imports every pipeline that it has, which takes seconds.
    stem = type(pipeline).__name__.removesuffix("Pipeline")
    kinds: dict[Task, str] = {"edit": "Img2Img", "inpaint": "Inpaint"}
    if "num_frames" in parameters(pipeline):
        kinds = {"edit": "ImageToVideo"}
    classes = {task: getattr(diffusers, f"{stem}{kind}Pipeline", None) for task, kind in kinds.items()}
    if "image" in parameters(pipeline):
        classes["edit"] = type(pipeline)
    built = {task: _sharing(found, pipeline) for task, found in classes.items() if found}
    return {task: sibling for task, sibling in built.items() if sibling}


def _sharing(sibling: Any, pipeline: Any) -> Any:
    if sibling is type(pipeline):
        return pipeline
    modules, options = sibling._get_signature_keys(sibling)
    if set(modules) - set(pipeline.components) - set(sibling._optional_components):
        return None
    settings = {name: pipeline.config[name] for name in options if name in pipeline.config}
    return sibling(**(settings | {name: pipeline.components.get(name) for name in modules}))


def size_step(pipeline: Any, dits: Iterable[Any]) -> int:
    """The pixels of one patch, which a width or height must be a multiple of."""
    patches = [_first(dit.config, "patch_size", "spatial_patch_size", "all_patch_size") for dit in dits]
    patch = max((p[-1] if isinstance(p, list | tuple) else p for p in patches), default=1)
    processor = _first(pipeline, "image_processor", "video_processor")
    return int(
        max(latent_scale(pipeline) * patch, _first(getattr(processor, "config", None), "vae_scale_factor"))
    )


def latent_scale(pipeline: Any) -> int:
    return int(
        _first(pipeline, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
    )


def frame_step(pipeline: Any) -> int:
    names = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
    return int(_first(pipeline, *names))


def describe(
    pipeline: Any, tasks: Mapping[Task, Any], dits: list[Any], warm_size: tuple[int, int]
) -> Abilities:
    declared = parameters(pipeline)
    default_size = None
    if "width" not in declared:
        default_size = warm_size
    elif declared["width"].default and declared["height"].default:
        default_size = declared["width"].default, declared["height"].default
    elif dits and isinstance(side := _first(pipeline, "default_sample_size", otherwise=None), int):
        default_size = (side * latent_scale(pipeline),) * 2
    # Where real guidance has an argument of its own, guidance_scale only feeds a distilled embedding.
    embeds = any(dit.config.get("guidance_embeds", True) for dit in dits)
    # Some models index rotary tables of fixed lengths (text, rows, columns). On a GPU, an index past the
    # end is an assertion that ruins the context.
    tables = next((dit.config["axes_lens"] for dit in dits if dit.config.get("axes_lens")), None)
    return Abilities(
        video="num_frames" in declared,
        tasks={task: parameters(runner) for task, runner in tasks.items()},
        size_step=size_step(pipeline, dits),
        frame_step=frame_step(pipeline),
        default_size=default_size,
        largest_side=min(tables[1:]) * size_step(pipeline, dits) if tables else None,
        most_tokens=tables[0] - _TOKEN_PADDING if tables else None,
        ignores_guidance="true_cfg_scale" in declared and not embeds,
        classes=max((dit.config.get("num_embeds_ada_norm") or 0 for dit in dits), default=0),
        labels=dict(getattr(pipeline, "labels", {})),
    )


def _first(owner: object, *names: str, otherwise: Any = 1) -> Any:
    return next((value for name in names if (value := getattr(owner, name, None))), otherwise)
