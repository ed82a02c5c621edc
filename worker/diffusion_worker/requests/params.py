"""A checked request, in the form that a rank runs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from diffusion_api.spec import Lora
from diffusion_worker.media.values import Size, Sound
from diffusion_worker.requests.capabilities import Task

LORA_SUFFIX = ".safetensors"


class Stamp(NamedTuple):
    """What tells two versions of a file apart. No program can set `changed`, unlike `modified`."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:  # NFS asks its server anew only when a file is opened.
            stat = os.fstat(file.fileno())
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class LoraFile(NamedTuple):
    """A LoRA on this machine, under the name that requests use for it."""

    name: str
    path: Path
    component: str | None = None  # The one DiT that it is for, if the spec says so.
    version: tuple[Stamp, ...] = ()  # Of the file and of its settings, once the rank has taken it.


class LoraChoice(NamedTuple):
    """A LoRA that a request uses, by its name in the spec, and its strength."""

    name: str
    scale: float


def default_loras(loras: Iterable[Lora]) -> tuple[LoraChoice, ...]:
    """The LoRAs of a request that names none."""
    return tuple(LoraChoice(lora.name, lora.scale) for lora in loras if lora.default)


@dataclass(frozen=True)
class RequestParams:
    """A checked request, in the form that a rank runs. `builder.py` builds it from the HTTP body."""

    task: Task
    arguments: Mapping[str, Any]
    seed: int
    loras: tuple[LoraChoice, ...] = ()
    frame_rate: float | None = None  # The rate at which the video file plays.
    soundtrack: Sound | None = None  # The uploaded sound that the video is made to, at its own sample rate.
    # False if the size comes from an upload and not from the client. The pipeline may then make another.
    exact_size: bool = True
    settings: Mapping[str, float] = field(default_factory=dict)  # Those of `SETTINGS` that it changes.
    extra_params: tuple[str, ...] = ()  # The names of those `arguments` that came from extra_params.
    # These two can change while a model is loaded. Without them, those of the model's start apply.
    lora_files: tuple[LoraFile, ...] = ()
    max_prompt_tokens: int | None = None

    @property
    def promised(self) -> Mapping[str, Any]:
        """The arguments that the output is checked against."""
        return {
            name: value
            for name, value in self.arguments.items()
            if self.exact_size or name not in Size._fields
        }
