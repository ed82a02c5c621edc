"""Which files of a component hold its weights. Works on names alone, for a folder or a Hub listing."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason, describe

SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
SINGLE_FILE_SUFFIXES = (*SAFETENSORS_SUFFIXES, ".gguf", ".ckpt", ".pt", ".pth", ".bin")
# The names that each library gives a model's weights, in the order that it tries them. {0} is the variant.
_NAMES = {
    "diffusers": [
        f"diffusion_pytorch_model{ending}"
        for suffix in ("safetensors", "bin")
        for ending in (f".{suffix}.index{{0}}.json", f".{suffix}{{0}}.index.json", f"{{0}}.{suffix}")
    ],
    "transformers": [
        "model{0}.safetensors",
        "model.safetensors.index{0}.json",
        "pytorch_model{0}.bin",
        "pytorch_model.bin.index{0}.json",
    ],
}
LIBRARIES = tuple(_NAMES)
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_|pytorch_)?model(?:-\d+-of-\d+)?(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
)


@dataclass(frozen=True)
class WeightsFile:
    """One file of weights, or the index of several."""

    name: str
    variant: str | None
    library: str  # The library whose naming scheme the file follows.

    @property
    def is_index(self) -> bool:
        return self.name.endswith(".json")

    @property
    def is_pickle(self) -> bool:
        return "safetensors" not in self.name


def candidates(names: Collection[str], variant: str | None, library: str) -> list[WeightsFile]:
    """The ways to load a model of this library, best first.

    A folder may hold a set of weights for each library. The other library's set is the last resort.
    """
    for owner in dict.fromkeys((library, *LIBRARIES)):
        for wanted in dict.fromkeys((variant, None)):
            order = dict.fromkeys(name.format(f".{wanted}" if wanted else "") for name in _NAMES[owner])
            if found := [WeightsFile(name, wanted, owner) for name in order if name in names]:
                return found
    return []


def member_folders(component: str, folders: Collection[str]) -> list[str]:
    """The folders of a component that holds several models: controlnet, controlnet_1, controlnet_2.

    MultiAdapter saves its third model as adapter_1_2, so that spelling counts too.
    """
    members = [component]
    while True:
        names = (f"{stem}_{len(members)}" for stem in (component, members[-1]))
        if not (following := next((name for name in names if name in folders), None)):
            return members
        members.append(following)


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


def summarize(names: Collection[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(sorted(names)[:8]) + (", …" if len(names) > 8 else "") if names else "nothing"
