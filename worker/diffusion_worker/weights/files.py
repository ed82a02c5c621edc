"""Which files of a component hold its weights. Works on names alone, for a folder or a Hub listing."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason, describe

MODEL_INDEX = "model_index.json"
_STEMS = {
    "safetensors": ("diffusion_pytorch_model", "model"),
    "bin": ("diffusion_pytorch_model", "pytorch_model"),
}
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_|pytorch_)?model(?:-\d+-of-\d+)?(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
)


@dataclass(frozen=True)
class WeightsFile:
    """One file of weights, or the index of several."""

    name: str
    variant: str | None

    @property
    def is_index(self) -> bool:
        return self.name.endswith(".json")

    @property
    def is_pickle(self) -> bool:
        return "safetensors" not in self.name


def candidates(names: Collection[str], variant: str | None) -> list[WeightsFile]:
    """The ways to load a component, best first, in the order that its library tries them."""
    for wanted in dict.fromkeys((variant, None)):
        tag = f".{wanted}" if wanted else ""
        order: list[str] = []
        for suffix, (diffusers, transformers) in _STEMS.items():
            order += [
                f"{diffusers}.{suffix}.index{tag}.json",
                f"{diffusers}.{suffix}{tag}.index.json",
                f"{diffusers}{tag}.{suffix}",
                f"{transformers}{tag}.{suffix}",
                f"{transformers}.{suffix}.index{tag}.json",
            ]
        if found := [WeightsFile(name, wanted) for name in dict.fromkeys(order) if name in names]:
            return found
    return []


def variants(names: Collection[str]) -> list[str]:
    return sorted({match[1] for name in names if (match := _WEIGHTS.fullmatch(name)) and match[1]})


def shards(index: Path, component: str) -> list[str]:
    """The files that an index names."""
    weight_map = read_json(index, component).get("weight_map")
    listed = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not listed or not all(isinstance(name, str) and "/" not in name for name in listed):
        message = f"{component}/{index.name} has no weight_map that names files beside it."
        raise Failure(Reason.CHECKPOINT_CORRUPT, message, component)
    return sorted(set(listed))


def read_json(path: Path, component: str | None = None) -> dict[str, Any]:
    label = f"{component}/{path.name}" if component else path.name
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(error, label, component) from error
    except (ValueError, RecursionError) as error:
        raise Failure(Reason.CHECKPOINT_CORRUPT, f"{label} is not JSON: {error}.", component) from error
    if not isinstance(value, dict):
        raise Failure(Reason.CHECKPOINT_CORRUPT, f"{label} is not a JSON object.", component)
    return value


def unreadable(error: Exception, label: str, component: str | None = None) -> Failure:
    """The failure for a file of the checkpoint that could not be opened or parsed."""
    if isinstance(error, FileNotFoundError):
        return Failure(Reason.CHECKPOINT_FILE_MISSING, f"{label} is absent, or a broken link.", component)
    if isinstance(error, PermissionError):
        return Failure(Reason.MODEL_ACCESS_DENIED, f"The worker's user may not read {label}.", component)
    return Failure(Reason.CHECKPOINT_CORRUPT, f"{label} cannot be read: {describe(error)}.", component)
