"""Everything that a start's measurements depend on.

The values of the weights, and where they come from, are left out, so that fine-tunes of one model share a
record. The spec counts whole, except for the fields that are named here. So a new field is safe by default.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from diffusion_worker.config import WorkerConfig
from diffusion_worker.lora.survey import survey
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.platforms.base import Platform
from diffusion_worker.software import software_digest
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.weights.component import Component

_SOURCE = {"uri", "weight_name"}
_SECRETS = {"token_secret_ref", "credentials_secret_ref"}
_CACHE = {"cache_claim_name", "cache_max_size"}
_TIMEOUTS = {"job_timeout_seconds", "request_timeout_seconds", "stall_timeout_seconds"}
_NOT_OF_THE_MODEL = {*_SOURCE, *_SECRETS, *_CACHE, "config_uri", "loras", "lora_folder", "components"}
_NOT_OF_A_PIPELINE = {*_TIMEOUTS, "job_store", "queue_size", "api_key_secret_ref", "aliases", "strict_fields"}
_PROVENANCE = {"_name_or_path", "name_or_path", "_diffusers_version", "transformers_version"}
# Variables with these prefixes choose allocators, kernels and workspaces.
_VARIABLES = ("PYTORCH_", "TORCH", "CUDA_", "CUBLAS", "CUDNN_", "NCCL_", "HIP_", "MIOPEN_", "DIFFUSERS_")
_PLACES = ("_VISIBLE_DEVICES", "_DIR")  # Those with these endings only say which device or folder is used.


def of_start(config: WorkerConfig, info: PipelineInfo, files: ModelFiles, platform: Platform) -> object:
    """What holds for all measurements of one rank's start."""
    configs = {str(path.relative_to(files.root)): path for path in files.root.glob("*/*config.json")}
    for name, found in {**files.linked, **files.components}.items():
        configs |= {f"{name}/{path.name}": path for path in found.path.glob("*config.json")}
    variables = {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES) and not k.endswith(_PLACES)}
    return {
        "software": software_digest(),
        "variables": variables,
        "device": platform.identity(),
        "spec": _of_spec(config),
        "pipeline": [info.adapter.name, dataclasses.replace(info.sampling, summary=None)],
        "index": _without_provenance(info.adapter.index),
        # Those of the models count below, since their folders here may be unused.
        "configs": {label: _read(path) for label, path in configs.items() if path.name != "config.json"},
        "components": [_of_component(component) for component in info.components],
        "loras": _of_loras(config, info),
    }


def of_plan(plan: MemoryPlan) -> object:
    """What tells one plan of a start from another."""
    return [plan.offload, plan.components, sorted(plan.weight_plans), plan.config.compile]


def digest(value: object) -> str:
    """A hash that is the same in every process, for plain values, dataclasses and pydantic's models."""
    return hashlib.sha256(json.dumps(value, default=_plain, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(map(digest, value)) if isinstance(value, set | frozenset) else repr(value)


def _of_spec(config: WorkerConfig) -> object:
    model = config.model
    return vars(config) | {
        "link_commits": None,
        "model": model.model_dump(mode="json", exclude=_NOT_OF_THE_MODEL),
        "overrides": {name: own.model_dump(exclude=_SOURCE) for name, own in model.components.items()},
        "serving": config.serving.model_dump(mode="json", exclude=_NOT_OF_A_PIPELINE),
    }


def _of_component(component: Component) -> object:
    model = component.meta_model
    config = getattr(model, "config", {})  # A single file's may differ from the one that was saved.
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [
        [component.name, component.role, type(model), component.dtype, component.quantized_as],
        _without_provenance(config.to_dict() if hasattr(config, "to_dict") else config),
        [_read(saved.folder / "config.json") for saved in component.saved],
        [(name, tensor.shape, str(tensor.dtype)) for name, tensor in tensors],
        sorted((e.member, e.key, e.shape, str(e.dtype)) for e in component.checkpoint.entries),
    ]


def _of_loras(config: WorkerConfig, info: PipelineInfo) -> object:
    """The stack that the largest request is measured with. Other LoRAs may come and go."""
    found = survey(info)
    return sorted(found.outlines[name].size for name in found.largest_stack(config))


def _read(path: Path) -> object:
    """A config. Loading reports one that it needs and cannot read."""
    with suppress(OSError, ValueError, RecursionError):
        return _without_provenance(json.loads(path.read_bytes())) if path.is_file() else None
    return None


def _without_provenance(config: object) -> object:
    if not isinstance(config, Mapping):
        return config
    # diffusers lists the settings that it has filled in, in the order of a set.
    ignored = {*_PROVENANCE, "_use_default_values"}
    return {str(key): _without_provenance(value) for key, value in config.items() if key not in ignored}
