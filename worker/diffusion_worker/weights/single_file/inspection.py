"""Inspects a component whose weights are in one file, or in a checkpoint that holds several components."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Role
from diffusion_worker.sources import weight_files
from diffusion_worker.sources.model_files import WeightsLocation
from diffusion_worker.weights import composition, libraries, weight_plan
from diffusion_worker.weights.checkpoint import Checkpoint, Entry
from diffusion_worker.weights.component import Component, ComponentOptions, SavedModel
from diffusion_worker.weights.libraries import Library
from diffusion_worker.weights.quantized import prequantized
from diffusion_worker.weights.quantized.quantized_weight import QuantizedWeight
from diffusion_worker.weights.single_file import absent_parts, layouts, reader, sampling_marks, tensors
from diffusion_worker.weights.single_file.layouts import Fit
from diffusion_worker.weights.single_file.reader import Contents, Stored
from diffusion_worker.weights.single_file.recipes import Recipe
from diffusion_worker.weights.single_file.sampling_marks import Marks

# No checkpoint holds this. As in diffusers' `from_single_file`, the pipeline runs without it.
SAFETY_CHECKER = "safety_checker"
# Quantised files keep their norms and biases wider than a model runs them, which is not worth a fallback.
_NOTABLE_SHARE = 0.1


def inspect_component(
    name: str,
    base_class: type | None,
    base_folder: Path,
    location: WeightsLocation,
    shared: bool,
    options: ComponentOptions,
    pipeline: composition.PipelineOutline,
) -> Component:
    """`base_class` is None if the base lacks the component. A `shared` file holds other components too."""
    path = location.path
    library, folder = _library_and_config(name, base_class, base_folder, path, shared)
    role, asked = options.role_and_dtype(name, library.model_class)
    pickled = reader.is_pickle(path)
    problem = Failure(Reason.NO_SAFETENSORS, f"{name} comes from {path.name}.", name) if pickled else None
    checkpoint = Checkpoint(weight_files.WeightsFile(path.name, None, library.name), (path,), (), problem)

    saved, dtype = SavedModel(folder, library, checkpoint), asked or torch.float32
    meta_model, quantized_as = saved.meta_model(name, dtype), None
    recipes: Mapping[str, Recipe] = {}
    marks = Marks(path.name, opened=False) if role == "dit" else None
    if not (pickled and location.headers_only):  # A pickle has no header, so only a worker can check it.
        contents = reader.read(path, name, location.headers_only)
        fit = _fit(name, role, meta_model, library, path, contents, shared, pipeline)
        file, recipes = contents.tensors, fit.recipes
        if role == "dit":
            marks = sampling_marks.read(path.name, contents, location.headers_only)
        checkpoint = replace(checkpoint, entries=_entries(path, recipes, file))
        if not asked and (stored := _stored_dtype(checkpoint, library)) != dtype:
            dtype, meta_model = stored, saved.meta_model(name, stored)
        absent_parts.remove(meta_model, fit.absent, name, path.name, pipeline)
        quantized_as = tensors.keep_quantized(meta_model, recipes, file)
        problem = problem or _why_not_mapped(name, meta_model, checkpoint)
    return Component(
        name=name,
        role=role,
        saved=(replace(saved, checkpoint=checkpoint),),
        container=None,
        checkpoint=checkpoint,
        dtype=dtype,
        meta_model=meta_model,
        weight_plan=recipes,
        why_not_mapped=problem,
        pre_quantized=False,
        single_file=True,
        quantized_as=quantized_as,
        marks=marks,
    )


def _library_and_config(
    name: str, base_class: type | None, base_folder: Path, path: Path, shared: bool
) -> tuple[Library, Path]:
    """The model's class and the folder of its config. One beside the file wins if it names that class."""
    kind, folder = base_class, base_folder
    if not shared and (beside := path.with_name("config.json")).is_file():
        config = weight_files.read_json(beside, name)
        named = [config.get("_class_name"), *(config.get("architectures") or ())]
        if not base_class or base_class.__name__ in named:
            kind, folder = (
                composition.class_of_folder(name, path.parent, base_class, base_folder),
                path.parent,
            )
    if not kind or libraries.is_model_container(kind) or not (library := libraries.library_of(kind)):
        message = (
            f"model.components.{name}: the base has no config for {path.name}. Put the model's config.json "
            "beside the file, or name a folder in diffusers' layout."
        )
        raise Failure(Reason.INVALID_COMPONENT_OVERRIDE, message, name)
    return library, folder


def _fit(
    name: str,
    role: Role,
    model: nn.Module,
    library: Library,
    path: Path,
    contents: Contents,
    shared: bool,
    pipeline: composition.PipelineOutline,
) -> Fit:
    """How the file holds the model's tensors, or a Failure that says why it does not."""
    file = contents.tensors
    absent = shared and not layouts.holds(name, role, file)
    fit = Fit({}, "") if absent else layouts.best_fit(name, role, model, library, contents, pipeline)
    if fit.fault is None:
        return fit
    kind, other = type(model).__name__, "model.configUri" if shared else "model.uri"
    if absent:
        message = f"{path.name} holds no {name} ({kind}). Set model.components.{name}.uri to one."
        raise Failure(Reason.CHECKPOINT_FILE_MISSING, message, name)
    found = (
        ""
        if fit.recipes
        else f" Its keys start with: {weight_files.summarize({k.split('.')[0] for k in file})}."
    )
    fix = f"Set {other} to a pipeline of the file's kind, or model.components.{name}.uri to another file."
    if any("lora" in key for key in file):
        fix = "It is a LoRA, so name it in model.loras."
    elif any(prequantized.is_part(key) for key in file):
        fix = "bitsandbytes or torchao quantised it, so name the folder that holds it and its config.json."
    message = f"{path.name} does not fit {name} ({kind}): {fit.fault}.{found} {fix}"
    raise Failure(fit.reason, message, name)


def _entries(path: Path, recipes: Mapping[str, Recipe], file: Mapping[str, Stored]) -> tuple[Entry, ...]:
    """The file's tensors under the model's names. A quantised one has the dtype uint8."""
    return tuple(
        Entry(path, name, recipe.shape, file[min(recipe.keys)].data.dtype)
        for name, recipe in recipes.items()
        if recipe.keys
    )


def _stored_dtype(checkpoint: Checkpoint, library: Library) -> torch.dtype:
    """What `dtype: auto` means. A quantised file does not say, and bfloat16 cannot overflow."""
    if any(entry.dtype is torch.uint8 for entry in checkpoint.entries):
        return torch.bfloat16
    return weight_plan.checkpoint_dtype(checkpoint, library)


def _why_not_mapped(name: str, model: nn.Module, checkpoint: Checkpoint) -> Failure | None:
    """The fallback, if a notable share of the weights is cast or dequantised while it loads."""
    state = model.state_dict(keep_vars=True)
    plain = [entry for entry in checkpoint.entries if not isinstance(state[entry.key], QuantizedWeight)]
    cast = [entry for entry in plain if entry.dtype != state[entry.key].dtype]
    share = sum(math.prod(e.shape) for e in cast) / sum(math.prod(e.shape) for e in checkpoint.entries)
    if share <= _NOTABLE_SHARE:
        return None
    largest = max(cast, key=lambda entry: math.prod(entry.shape))
    stored = "quantised" if largest.dtype is torch.uint8 else weight_plan.dtype_name(largest.dtype)
    message = (
        f"{largest.key} is {stored} in {largest.file.name} and is held in "
        f"{weight_plan.dtype_name(state[largest.key].dtype)} ({share:.0%} of the weights of {name} differ)."
    )
    return Failure(Reason.DTYPE_MISMATCH, message, name)
