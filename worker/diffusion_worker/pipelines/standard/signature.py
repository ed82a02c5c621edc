"""What a pipeline takes and makes, read from the signature of its class. Nothing here runs a model."""

import dataclasses
import dis
import inspect
import re
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any

from diffusers.utils import BaseOutput

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.pipelines import annotations
from diffusion_worker.pipelines.adapter import ExpectedComponent
from diffusion_worker.pipelines.media_inputs import MediaInput
from diffusion_worker.requests.capabilities import ALIASES, Parameter

# The spec and the worker count on these, even where a pipeline never reads one.
_ALWAYS_TAKEN = re.compile("prompt|width|height|num_frames|num_inference_steps|guidance_scale|strength")
_OTHER_PRODUCTS = {
    "audio": "audio only",
    "embed": "embeddings for another pipeline",
    "sequences|text": "text",
}


def components(pipeline_class: type) -> dict[str, ExpectedComponent]:
    """The entries of model_index.json that diffusers loads for this class."""
    taken = diffusers_compat.init_arguments(pipeline_class)
    return {
        name: ExpectedComponent(
            name not in taken.optional_components,
            tuple(dict.fromkeys(annotations.model_classes(declared.annotation))),
        )
        for name, declared in inspect.signature(pipeline_class).parameters.items()
        if name in taken.components
    }


@cache
def _declared(pipeline_class: Any) -> dict[str, inspect.Parameter]:
    """The named arguments of the pipeline's `__call__`, with string annotations evaluated."""
    arguments = {}
    for declared in list(inspect.signature(pipeline_class.__call__).parameters.values())[1:]:
        if declared.kind not in (declared.VAR_KEYWORD, declared.VAR_POSITIONAL):
            annotation = declared.annotation
            if isinstance(annotation, str):
                annotation = _evaluate(annotation, pipeline_class)
            arguments[declared.name] = declared.replace(annotation=annotation)
    return arguments


def parameters(pipeline_class: type) -> dict[str, Parameter]:
    """The arguments of the pipeline's `__call__`. One that is in `ALIASES` appears under its usual name.

    An option that the pipeline declares and never reads is left out.
    """
    return {
        ALIASES.get(name, name): annotations.parameter(declared)
        for name, declared in _declared(pipeline_class).items()
        if name not in _unread(pipeline_class)
    }


@cache
def _unread(pipeline_class: Any) -> frozenset[str]:
    """The options that `__call__` never reads. Many were copied from another pipeline's signature."""
    code = inspect.unwrap(pipeline_class.__call__).__code__
    read = set(code.co_cellvars)
    for load in (each for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname):
        read.update(load.argval if isinstance(load.argval, tuple) else [load.argval])
    return frozenset(
        name
        for name, declared in _declared(pipeline_class).items()
        if name in code.co_varnames and name not in read and not _ALWAYS_TAKEN.fullmatch(name)
        if annotations.kinds_of(declared.annotation) and declared.default is not declared.empty
    )


def aliased_names(pipeline_class: type) -> dict[str, str]:
    """For each usual name that this pipeline does not use, the name that it has in its place."""
    return {usual: own for own, usual in ALIASES.items() if own in _declared(pipeline_class)}


def media_inputs(pipeline_class: type) -> list[MediaInput]:
    return [
        annotations.media_input(pipeline_class, declared, _declared(pipeline_class).keys())
        for declared in _declared(pipeline_class).values()
        if annotations.takes_media(declared)
    ]


def output_field(pipeline_class: Any) -> str | None:
    """The first field of the output class that `__call__` refers to, such as images, frames or audios."""
    call = inspect.unwrap(pipeline_class.__call__)
    for name in call.__code__.co_names:
        value: Any = call.__globals__.get(name)
        if dataclasses.is_dataclass(value) and isinstance(value, type) and issubclass(value, BaseOutput):
            return dataclasses.fields(value)[0].name
    return None


def check_servable(pipeline_class: Any) -> None:
    """Refuse a pipeline that no request for an image or a video could ever use."""
    if not any("__call__" in vars(base) for base in pipeline_class.__mro__):
        raise Failure(Reason.PIPELINE_UNSUPPORTED, f"{pipeline_class.__name__} cannot be called.")
    field, media = output_field(pipeline_class) or "", media_inputs(pipeline_class)
    tensors = [
        name
        for name, declared in _declared(pipeline_class).items()
        if declared.default is declared.empty
        and "Tensor" in str(declared.annotation)
        and name not in (*(argument.name for argument in media), "prompt")
    ]
    if product := next((text for words, text in _OTHER_PRODUCTS.items() if re.search(words, field)), None):
        why = f"makes {product}, and the API serves images and video"
    elif tensors:
        why = (
            f"needs {' and '.join(tensors)} from another pipeline, and no request can carry tensors. If the "
            "model has a combined pipeline, save that one"
        )
    elif not any("scheduler" in name for name in inspect.signature(pipeline_class.__init__).parameters):
        why = "has no scheduler: it is one stage of another pipeline, such as a latent upsampler"
    elif hasattr(pipeline_class, "invert") and all(argument.is_mask for argument in media):
        why = "works only after a separate call that inverts an image, and a request is one call"
    else:
        return
    raise Failure(Reason.PIPELINE_UNSUPPORTED, f"{pipeline_class.__name__} {why}.")


def check_warm_up_params(pipeline_class: type, params: Mapping[str, Any]) -> None:
    names = [*_declared(pipeline_class), *aliased_names(pipeline_class)]
    annotations.check_warm_up_params(pipeline_class.__name__, names, media_inputs(pipeline_class), params)


def _evaluate(annotation: str, pipeline_class: Any) -> object:
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, inspect.unwrap(pipeline_class.__call__).__globals__)["value"]
    except (NameError, TypeError):
        return annotation
