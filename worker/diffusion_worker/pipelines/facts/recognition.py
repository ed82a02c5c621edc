"""Finds a model's row in the table of known models: by its configs, or by its name where those cannot tell.

The name is that of whatever holds the DiT's weights. A base that only lends its configs does not count.
A modular pipeline is looked up as the standard pipeline of the same model, so one row serves both.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from diffusion_api.spec import Lora, Model
from diffusion_worker.pipelines.facts import schedulers
from diffusion_worker.pipelines.facts.known_models import KNOWN_MODELS, KnownModel
from diffusion_worker.pipelines.facts.sampling import Sampling
from diffusion_worker.pipelines.facts.schedulers import SchedulerChoice
from diffusion_worker.requests.capabilities import Recognised
from diffusion_worker.requests.few_steps import beside_loras, has_words, unless_hinted
from diffusion_worker.sources.weight_files import SINGLE_FILE_SUFFIXES

Config = Mapping[str, Any]
# These words say that a distillation has been undone.
_UNDISTILLED = "(de|un) ?(distill?(ed)?|turbo)"
# The parts of a path that any model may have.
_NO_NAME = re.compile(r"(transformer|unet)(_\d)?|(diffusion_pytorch_)?model(\.\w+)?|snapshots|[0-9a-f]{40}")
# Modular classes whose standard class is not simply the name without "Modular", or which stand for values
# that a standard pipeline has in its index.
_STANDARD_FORMS: Mapping[str, tuple[str, Config]] = {
    "Flux2KleinModularPipeline": ("Flux2KleinPipeline", {"is_distilled": True}),
    "Flux2KleinBaseModularPipeline": ("Flux2KleinPipeline", {"is_distilled": False}),
    "HeliosPyramidDistilledModularPipeline": ("HeliosPyramidPipeline", {"is_distilled": True}),
    "Krea2TurboModularPipeline": ("Krea2Pipeline", {"is_distilled": True}),
    "WanImage2VideoModularPipeline": ("WanImageToVideoPipeline", {}),
    "Wan22ModularPipeline": ("WanPipeline", {"boundary_ratio": 0.875}),
    "Wan22Image2VideoModularPipeline": ("WanImageToVideoPipeline", {}),
    "Wan22VaceModularPipeline": ("WanVACEPipeline", {}),
}


@dataclass(frozen=True)
class Evidence:
    """What a model is recognised from."""

    pipeline: str  # The name of its class, in the standard form.
    dit: Config  # The first DiT's.
    index: Config
    scheduler: Config  # The base's, without model.scheduler.
    names: Sequence[str]  # Of what holds each DiT's weights.
    loras: Sequence[Lora]
    borrows_configs: bool  # A DiT's weights come from elsewhere than the pipeline's folder.


def weights_name(uri: str, weight_name: str | None = None) -> str:
    """The name of a file, or else of the folder or repository that a URI leads to."""
    location = uri.partition("://")[2]
    if uri.startswith("hf://"):
        location = location.partition("@")[0].rpartition("/")[2]
    parts = [part for part in f"{location}/{weight_name or ''}".split("/") if part]
    if parts and parts[-1].endswith(SINGLE_FILE_SUFFIXES):
        parts[-1] = parts[-1].rpartition(".")[0]
    name = next((part for part in reversed(parts) if not _NO_NAME.fullmatch(part)), "")
    return name.rpartition("--")[2] if name.startswith("models--") else name  # As in the Hub's own cache.


def standard_form(pipeline: str) -> tuple[str, Config]:
    """The name by which the table knows a pipeline class, and what the class implies of the index."""
    return _STANDARD_FORMS.get(pipeline, (pipeline.replace("ModularPipeline", "Pipeline"), {}))


def gather(
    model: Model, pipeline: str, dits: Mapping[str, Any], index: Config, scheduler: Config
) -> Evidence:
    """`dits` has the config of each DiT, under the name of its component."""
    replaced = {name: own for name, own in model.components.items() if name in dits and own.uri}
    holders = [replaced.get(name, model) for name in dits]
    standard, implied = standard_form(pipeline)
    return Evidence(
        pipeline=standard,
        dit=next((config for config in dits.values() if isinstance(config, Mapping)), {}),
        index={**implied, **index},
        scheduler=scheduler,
        names=[weights_name(holder.uri or "", holder.weight_name) for holder in holders],
        loras=model.loras,
        borrows_configs=bool(replaced or model.config_uri),
    )


def recognise(evidence: Evidence) -> Recognised | None:
    for row in KNOWN_MODELS:
        if by := _match(row, evidence):
            settings = row.settings if row.distilled else unless_hinted(row.settings, evidence.names)
            return beside_loras(Recognised(row.name, by, settings, row.distilled), evidence.loras)
    return None


def with_needed_settings(sampling: Sampling, known: Recognised | None, base: Config) -> Sampling:
    """Add the scheduler settings that a row relies on, unless the spec or a file's marks have set them.

    `base` is the config of the base's scheduler.
    """
    needs = next((row.needs for row in KNOWN_MODELS if known and row.name == known.name), {})
    asked = sampling.scheduler or SchedulerChoice()
    if not known or not needs or not (class_name := asked.class_name or base.get("_class_name")):
        return sampling
    taken = inspect.signature(schedulers.scheduler_class(class_name)).parameters
    added = {
        name: value
        for name, value in needs.items()
        if name in taken and name not in asked.config and base.get(name, taken[name].default) != value
    }
    if not added:
        return sampling
    listed = ", ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in added.items())
    summary = " ".join(filter(None, [sampling.summary, f"Applied for {known.name}: {listed}."]))
    scheduler = SchedulerChoice(asked.class_name, added | dict(asked.config))
    return replace(sampling, scheduler=scheduler, summary=summary)


def _match(row: KnownModel, evidence: Evidence) -> Literal["configs", "name"] | None:
    if not re.match(row.pipelines, evidence.pipeline) or not _holds(evidence.dit, row.dit):
        return None
    if row.distilled and has_words("|".join(filter(None, [_UNDISTILLED, row.unless_named])), evidence.names):
        return None
    if not (row.index or row.scheduler or row.named):
        return "configs"
    if row.index and _holds(evidence.index, row.index):
        return "configs"
    if row.scheduler and not evidence.borrows_configs and _holds(evidence.scheduler, row.scheduler):
        return "configs"
    configs_tell = row.index and not evidence.borrows_configs
    if row.named and not configs_tell and has_words(row.named.pattern, evidence.names):
        return "name"
    return None


def _holds(config: Config, wanted: Config) -> bool:
    def same(value: Any, expected: Any) -> bool:
        value = list(value) if isinstance(value, tuple) else value
        return value in (list(expected) if isinstance(expected, set) else [expected])

    return all(same(config.get(key), expected) for key, expected in wanted.items())
