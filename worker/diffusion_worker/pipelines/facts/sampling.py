"""How a pipeline samples. In each setting, the spec wins over a file's marks, and they over the base."""

import inspect
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import diffusers

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.spec import Scheduler
from diffusion_worker.pipelines.facts import schedulers
from diffusion_worker.pipelines.facts.schedulers import SchedulerChoice
from diffusion_worker.sources.pipeline_layout import PipelineLayout
from diffusion_worker.weights import libraries
from diffusion_worker.weights.component import Component
from diffusion_worker.weights.single_file.sampling_marks import PREDICTION, V_PRED, ZERO_SNR, Marks

# Marks speak of these alone. Trainers also write them into flow-matching models, where they mean nothing.
_DIFFUSION_PREDICTIONS = ("epsilon", "v_prediction", "sample")
# What takes the place of a base's scheduler that cannot follow the marks. The last two are the models' own.
_FOR_ZERO_SNR, _FOR_COSXL = "EulerDiscreteScheduler", "EDMEulerScheduler"
_FOR_PLAYGROUND = "EDMDPMSolverMultistepScheduler"
_SPACING = "timestep_spacing"
_SET_PREDICTION = f"Set model.scheduler.config.{PREDICTION} to what the model predicts."
_HALF_PRECISION = 2**-8  # A file may hold its numbers in bfloat16, and then still agrees with the base.


@dataclass(frozen=True)
class Sampling:
    """What to change in the pipeline that the base's configs describe."""

    scheduler: SchedulerChoice | None = None
    vae: Mapping[str, Any] = field(default_factory=dict)
    is_cosxl: bool = False
    summary: str | None = None  # For the status: the file's marks, and what became of each setting.


def resolve(
    layout: PipelineLayout,
    index: Mapping[str, Any],
    components: Sequence[Component],
    section: Scheduler | None,
) -> Sampling:
    """`index` is the base's model_index.json. Raises a Failure if the marks cannot be followed."""
    marks = next((component.marks for component in components if component.marks), None)
    base: Any = _base_scheduler(layout, index) if marks else None
    asked = SchedulerChoice(section.class_name, section.config) if section else None
    spec = asked or SchedulerChoice()
    if not marks or not _predicts_diffusion(base) or spec.config.get(PREDICTION) == "flow_prediction":
        return Sampling(asked)
    if not marks.opened:
        summary = f"{marks.file} is a pickle, so only a worker can read its marks."
        return Sampling(asked and _valid_with_any_marks(asked, base), summary=summary)
    settings, notes = _marked_settings(marks, spec, base)
    zero_snr = ZERO_SNR in settings and bool(spec.config.get(ZERO_SNR, True))
    kind = _scheduler_class(marks, spec, type(base), zero_snr)
    own = dict(spec.config)
    if ZERO_SNR in settings and ZERO_SNR not in _settings_of(kind):  # The spec has turned it off.
        del own[ZERO_SNR]
    inherited = _inherited(kind, layout)
    if zero_snr and not base.config.get(ZERO_SNR) and inherited.get(_SPACING) == "leading":
        settings[_SPACING] = "trailing"  # `leading` skips the last timestep, the only one of pure noise.
    if marks.is_cosxl and not _is_edm(type(base)):
        settings["sigma_schedule"] = "exponential"

    overruled = {name: spec.config[name] for name in settings if name in spec.config}
    wanted = {name: value for name, value in settings.items() if name in inherited and name not in overruled}
    changed = _differing(wanted, inherited, marks.unread)
    vae = _vae_changes(marks, components)
    new_class = {"className": kind.__name__} if kind is not type(base) and not spec.class_name else {}
    applied = _differing(wanted, base.config, marks.unread) | changed
    applied = new_class | applied | {f"vae.{name}": value for name, value in vae.items()}
    summary = " ".join([_summary(marks, applied, wanted, overruled), *notes])
    merged = SchedulerChoice(kind.__name__, changed | own)
    return Sampling(merged if asked or new_class or changed else None, vae, marks.is_cosxl, summary)


def _marked_settings(marks: Marks, spec: SchedulerChoice, base: Any) -> tuple[dict[str, Any], list[str]]:
    """The settings that the marks ask for, and a sentence on any that is left out."""
    settings, decided = dict(marks.scheduler), PREDICTION in spec.config
    if marks.unknown and not decided:
        raise _refusal(marks, f"which is no kind of prediction that is known. {_SET_PREDICTION}")
    prediction = spec.config.get(PREDICTION, settings.get(PREDICTION, base.config[PREDICTION]))
    if prediction != "epsilon" or marks.is_edm or V_PRED in marks.found:
        return settings, []
    # At an SNR of zero, a prediction of the noise says nothing of the image.
    overturns_base = not decided and base.config[PREDICTION] != "epsilon"
    if overturns_base and spec.config.get(ZERO_SNR, base.config.get(ZERO_SNR)):
        why = f"and no model with the scheduler's {ZERO_SNR} predicts that, so one of the two is wrong."
        raise _refusal(marks, f"{why} {_SET_PREDICTION}")
    if settings.pop(ZERO_SNR, False):
        return settings, ["Zero terminal SNR is not applied, because the model predicts epsilon."]
    return settings, []


def _base_scheduler(layout: PipelineLayout, index: Mapping[str, Any]) -> Any:
    entry = index.get("scheduler")
    kind: Any = (
        libraries.stock_class(*map(str, entry)) if isinstance(entry, list) and len(entry) == 2 else None
    )
    try:
        return kind and kind.from_pretrained(str(layout.folder("scheduler")), local_files_only=True)
    except Exception as error:
        message = f"The base's scheduler did not load: {describe(error)}"
        raise Failure(Reason.LOAD_FAILED, message, "scheduler") from error


def _settings_of(kind: type) -> Collection[str]:
    return inspect.signature(kind).parameters.keys()


def _predicts_diffusion(scheduler: Any) -> bool:
    has_setting = scheduler is not None and PREDICTION in _settings_of(type(scheduler))
    return has_setting and scheduler.config[PREDICTION] in _DIFFUSION_PREDICTIONS


def _is_edm(kind: type) -> bool:
    return kind.__name__.startswith("EDM")


def _scheduler_class(marks: Marks, spec: SchedulerChoice, base: type, zero_snr: bool) -> type:
    """The spec's class, or else the base's if that can follow the marks, or else one that can."""
    kind = schedulers.scheduler_class(spec.class_name) if spec.class_name else base
    fix = "Remove model.scheduler.className, or set it to"
    if marks.is_edm:
        if _is_edm(kind):
            return kind
        if spec.class_name:
            why = f"so it is an EDM model, and {kind.__name__} would give noise."
            raise _refusal(marks, f"{why} {fix} {_FOR_COSXL} or {_FOR_PLAYGROUND}.")
        return schedulers.scheduler_class(_FOR_COSXL if marks.is_cosxl else _FOR_PLAYGROUND)
    unsuited = _is_edm(kind) and V_PRED in marks.found and PREDICTION not in spec.config
    only_epsilon = PREDICTION not in _settings_of(kind)
    if unsuited or (only_epsilon and marks.scheduler.get(PREDICTION, "epsilon") != "epsilon"):
        if _is_edm(base):
            fix = "Take the configs from a pipeline of the file's kind, with a scheduler such as"
        raise _refusal(marks, f"and {kind.__name__} would give noise with it. {fix} {_FOR_ZERO_SNR}.")
    if not zero_snr or ZERO_SNR in _settings_of(kind):
        return kind
    if spec.class_name or _is_edm(kind):
        why = f"and {kind.__name__} has no {ZERO_SNR}. {fix} {_FOR_ZERO_SNR} or DPMSolverMultistepScheduler."
        raise _refusal(marks, f"{why} To sample without it, set model.scheduler.config.{ZERO_SNR} to false.")
    return schedulers.scheduler_class(_FOR_ZERO_SNR)


def _inherited(kind: Any, layout: PipelineLayout) -> dict[str, Any]:
    """The settings that `from_config` would give this class: the base's, or else its own defaults."""
    saved = kind.load_config(str(layout.folder("scheduler")), local_files_only=True)
    return {name: saved.get(name, each.default) for name, each in inspect.signature(kind).parameters.items()}


def _valid_with_any_marks(asked: SchedulerChoice, base: Any) -> SchedulerChoice:
    """The choice without the settings that only a file's marks could make valid. The worker checks those."""
    kind = schedulers.scheduler_class(asked.class_name) if asked.class_name else type(base)
    others = () if asked.class_name else (_FOR_ZERO_SNR, _FOR_COSXL, _FOR_PLAYGROUND)
    possible = {ZERO_SNR}.union(*(_settings_of(getattr(diffusers, name)) for name in others))
    unchecked = possible.difference(_settings_of(kind))
    return SchedulerChoice(asked.class_name, {k: v for k, v in asked.config.items() if k not in unchecked})


def _vae_changes(marks: Marks, components: Sequence[Component]) -> dict[str, Any]:
    """The statistics describe the denoiser's latents, so they hold wherever the VAE comes from."""
    if not marks.vae:
        return {}
    vae: Any = next((component.meta_model for component in components if component.name == "vae"), None)
    counts = {len(value) for value in marks.vae.values() if isinstance(value, list)}
    if not isinstance(vae, diffusers.AutoencoderKL) or counts != {vae.config["latent_channels"]}:
        why = f"which describe an AutoencoderKL with {' or '.join(map(str, sorted(counts)))} latent channels."
        raise _refusal(marks, f"{why} Set model.components.vae.uri to one.", "vae")
    return _differing(marks.vae, vae.config, marks.unread)


def _differing(
    wanted: Mapping[str, Any], present: Mapping[str, Any], unread: Collection[str]
) -> dict[str, Any]:
    return {k: value for k, value in wanted.items() if k in unread or not _same(value, present.get(k))}


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=_HALF_PRECISION)
    return bool(ours == theirs)


def _summary(
    marks: Marks, applied: Mapping[str, Any], wanted: Mapping[str, Any], overruled: Mapping[str, Any]
) -> str:
    groups = {
        "Applied": applied,
        "The base already has": {name: value for name, value in wanted.items() if name not in applied},
        "The spec overrides": overruled,
    }
    unread = marks.unread.difference(overruled)
    listed = [f"{title}: {_listed(group, unread)}." for title, group in groups.items() if group]
    return " ".join([f"{marks.file} is marked {', '.join(marks.found)}.", *listed])


def _listed(settings: Mapping[str, Any], unread: Collection[str]) -> str:
    def shown(name: str, value: Any) -> str:
        if name.removeprefix("vae.") in unread:
            return f"{name} as a worker reads it from the file"
        return f"{name}={value if isinstance(value, str) else json.dumps(value)}"

    return ", ".join(shown(name, value) for name, value in settings.items())


def _refusal(marks: Marks, rest: str, component: str = "scheduler") -> Failure:
    message = f"{marks.file} is marked {', '.join(marks.found)}, {rest}"
    return Failure(Reason.INVALID_COMPONENT_OVERRIDE, message, component)
