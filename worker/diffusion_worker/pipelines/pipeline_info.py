"""Pipeline inspection: lists a pipeline's components from configs and headers, without loading weights.

Each component gets a meta model, and a host-weight plan or the reason why it has none.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import ComponentOverride, Model
from diffusion_api.validation import suggest
from diffusion_worker.pipelines.adapter import PipelineAdapter
from diffusion_worker.pipelines.facts import recognition, sampling
from diffusion_worker.pipelines.facts.sampling import Sampling
from diffusion_worker.pipelines.registry import adapter_for
from diffusion_worker.requests.capabilities import Recognised
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources import weight_files
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.sources.pipeline_index import names_class
from diffusion_worker.sources.pipeline_layout import PipelineLayout
from diffusion_worker.weights import composition, libraries
from diffusion_worker.weights.component import Component, ComponentOptions
from diffusion_worker.weights.folder import inspect_folder
from diffusion_worker.weights.single_file.inspection import SAFETY_CHECKER, inspect_component


@dataclass(frozen=True)
class PipelineInfo:
    """What inspection found out about a pipeline: its adapter and its components."""

    adapter: PipelineAdapter
    components: tuple[Component, ...]
    sampling: Sampling = field(default_factory=Sampling)
    loras: tuple[LoraFile, ...] = ()
    known: Recognised | None = None  # Set if it is in the table of known models.
    missing_loras: Mapping[str, Failure] = field(default_factory=dict)

    @property
    def dits(self) -> dict[str, nn.Module]:
        """The meta models of the denoisers, by name."""
        return {
            component.name: component.meta_model for component in self.components if component.role == "dit"
        }


def inspect_pipeline(files: ModelFiles, model: Model) -> PipelineInfo:
    adapter = adapter_for(layout := files.layout(model), model)
    index, taken = adapter.index, set(adapter.components)
    outline = composition.PipelineOutline(adapter.name, taken)
    entries = {name: entry for name, entry in index.items() if name in taken}
    if files.checkpoint and SAFETY_CHECKER not in files.components:
        entries.pop(SAFETY_CHECKER, None)
    models = {name: kind for name, entry in entries.items() if (kind := _model_class(layout, name, entry))}
    # A modular pipeline loads each tokenizer or scheduler by itself, so the spec may say where one is.
    weightless = {
        name for name in entries.keys() - models if layout.is_modular and names_class(entries[name])
    }
    for name in sorted(weightless & set(model.components)):
        _check_only_a_source(name, model.components[name])
    added = sorted(set(files.components) & taken - {*models, *weightless})
    for name in sorted(set(model.components) - {*models, *added, *weightless}):
        advice = (
            "To add it, set model.pipelineClass to one that takes it." if name in files.components else ""
        )
        message = f"{adapter.name} has no such model. {suggest(name, models)} {advice}".strip()
        raise Failure(Reason.INVALID_COMPONENT_OVERRIDE, f"model.components.{name}: {message}", name)
    if model.pipeline_class:
        _require_components(adapter, {*entries, *added})
    components = tuple(
        _inspect(name, kind, files, layout, ComponentOptions.resolve(name, model), outline)
        for name, kind in models.items()
    )
    # An added component exchanges tensors with the DiT at every step, and is often published in float32.
    dit_dtype = next((component.dtype for component in components if component.role == "dit"), None)
    components += tuple(
        _inspect(name, None, files, layout, ComponentOptions.resolve(name, model, dit_dtype), outline)
        for name in added
    )
    for component in components:
        if component.name in added or (model.pipeline_class and component.role == "dit"):
            _check_accepted(adapter, component)
    _check_variant(model.variant, components)
    resolved = sampling.resolve(layout, entries, components, model.scheduler)
    dits = {part.name: getattr(part.meta_model, "config", {}) for part in components if part.role == "dit"}
    scheduler = _scheduler_config(layout, entries)
    known = recognition.recognise(recognition.gather(model, adapter.name, dits, index, scheduler))
    resolved = recognition.with_needed_settings(resolved, known, scheduler)
    return PipelineInfo(adapter, components, resolved, files.loras, known, files.missing_loras)


def _check_only_a_source(name: str, override: ComponentOverride) -> None:
    if not override.uri or override != ComponentOverride(uri=override.uri, weightName=override.weight_name):
        message = f"model.components.{name}: it has no weights, so it takes only a uri and a weightName."
        raise Failure(Reason.INVALID_COMPONENT_OVERRIDE, message, name)


def _require_components(adapter: PipelineAdapter, present: Collection[str]) -> None:
    """Refuse a pipeline class that needs a component which neither the base nor the spec gives."""
    for name, expected in sorted(adapter.components.items()):
        if expected.required and name not in present:
            message = (
                f"{adapter.name} needs a {name}, which the model lacks. Set model.components.{name}.uri."
            )
            raise Failure(Reason.INVALID_COMPONENT_OVERRIDE, message, name)


def _check_accepted(adapter: PipelineAdapter, component: Component) -> None:
    """Refuse a component that the pipeline does not take, such as another model's ControlNet."""
    name, model = component.name, component.meta_model
    if (accepted := adapter.components[name].model_classes) and not isinstance(model, accepted):
        message = (
            f"The {name} is a {type(model).__name__}, and the pipeline needs a {accepted[0].__name__}. "
            f"Change model.pipelineClass from {adapter.name}, or set model.components.{name}.uri."
        )
        raise Failure(Reason.INVALID_COMPONENT_OVERRIDE, message, name)


def _scheduler_config(layout: PipelineLayout, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The base's, with the class that model_index.json names. Loading reports one that cannot be read."""
    with suppress(Failure):
        if isinstance(entry := entries.get("scheduler"), list) and len(entry) == 2:
            config = weight_files.read_json(layout.folder("scheduler") / "scheduler_config.json")
            return config | {"_class_name": entry[1]}
    return {}


def _inspect(
    name: str,
    base_class: type | None,
    files: ModelFiles,
    layout: PipelineLayout,
    options: ComponentOptions,
    pipeline: composition.PipelineOutline,
) -> Component:
    """One component, from wherever the spec says that it comes."""
    base_folder, own = layout.base_folder(name), files.components.get(name)
    if not own and (linked := files.linked.get(name)) and linked.path.is_file():
        own = linked
    if own and own.path.is_dir():
        kind = composition.class_of_folder(name, own.path, base_class, base_folder)
        return inspect_folder(name, kind, {name: own.path}, options, own.headers_only)
    if location := own or files.checkpoint:
        return inspect_component(name, base_class, base_folder, location, own is None, options, pipeline)
    assert base_class
    folders = {name: base_folder}
    if libraries.is_model_container(base_class):
        beside = [path.name for path in base_folder.parent.iterdir()]
        others = weight_files.member_folders(base_folder.name, beside)[1:]
        folders |= {label: base_folder.with_name(label) for label in others}
    names = [path.name for path in base_folder.iterdir()]
    options = replace(options, variant=layout.entries[name].variant_among(names, options.variant))
    return inspect_folder(name, base_class, folders, options, files.linked.get(name, files).headers_only)


def _check_variant(variant: str | None, components: tuple[Component, ...]) -> None:
    if variant and not any(component.checkpoint.source.variant for component in components):
        folders = (saved.folder for component in components for saved in component.saved[:1])
        offered = weight_files.variants([path.name for folder in folders for path in folder.iterdir()])
        message = f"No component has the variant {variant}. Variants found: {', '.join(offered) or 'none'}."
        raise Failure(Reason.CHECKPOINT_FILE_MISSING, message)


def _model_class(layout: PipelineLayout, name: str, entry: Any) -> type | None:
    """The class of an entry of model_index.json, if it is a model with weights."""
    if not isinstance(entry, list) or len(entry) != 2 or None in entry:
        return None
    entry_class = libraries.stock_class(str(entry[0]), str(entry[1]))
    holds_weights = layout.is_modular and names_class(entry) and layout.entries[name].has_weights
    if entry_class and holds_weights and entry_class.__name__.startswith("AutoModel"):
        own = layout.replaced.get(name)
        entry_class = libraries.chosen_class(
            entry_class, own if own and own.is_dir() else layout.base_folder(name), name
        )
    is_model = bool(entry_class and issubclass(entry_class, nn.Module))
    if not entry_class or ((is_model or holds_weights) and not libraries.library_of(entry_class)):
        message = f"{name} is a {entry[0]}.{entry[1]}, which is no stock class of diffusers or transformers."
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message, name)
    if is_model and layout.is_modular and name in layout.replaced:
        return entry_class
    folder, vocabularies = (
        layout.folder(name) if layout.is_modular else layout.base_folder(name),
        set(getattr(entry_class, "vocab_files_names", {}).values()),
    )
    configs = (
        ["config.json"]
        if is_model
        else [getattr(entry_class, "config_name", None) or "*processor_config.json"]
    )
    # transformers would build a tokenizer from nothing, and every prompt would read the same.
    wanted = [*vocabularies, "tokenizer.json"] if vocabularies else configs
    if not any(any(folder.glob(pattern)) for pattern in wanted):
        if folder == layout.root:
            message = f"{layout.index_file} names {name}/, which is absent."
            raise Failure(Reason.CHECKPOINT_FILE_MISSING, message, name)
        if vocabularies:
            message = f"{name}/ has none of: {', '.join(sorted(vocabularies))}."
            raise Failure(Reason.CHECKPOINT_FILE_MISSING, message, name)
    return entry_class if is_model else None
