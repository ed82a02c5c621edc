"""Turns a LoRA's file into a list of updates. It changes no model.

Files are read, and never mapped. Reading a mapping of a file that has been cut short would end the process.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.lora import minimax_h3
from diffusion_worker.lora.components import Components
from diffusion_worker.lora.keys import BadLora, layers_of, listed
from diffusion_worker.lora.matching import Match, PipelineTargets
from diffusion_worker.lora.peft_config import PeftConfig
from diffusion_worker.lora.size import Size, size_of
from diffusion_worker.lora.update import Form, Update
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.weights import checkpoint

_LAYOUTS_KEPT = 16
_LARGEST_HEADER = 4 * 2**20  # Of a layout that is kept.


@dataclass(frozen=True)
class LoraContents:
    """What a file does to a pipeline."""

    updates: Sequence[Update]
    skipped: Sequence[str]  # The keys that the model has no place for.


@dataclass(frozen=True)
class Outline:
    """What the header of a file that fits the pipeline tells."""

    size: Size
    skipped: Sequence[str]
    key_count: int

    def count_skipped(self, file: LoraFile) -> str:
        return f"{len(self.skipped)} of the {self.key_count} keys of {file.name} ({file.path.name})"

    def describe_skipped(self, file: LoraFile) -> str:
        return f"{self.count_skipped(file)}: {listed(self.skipped)}"


class LoraReader:
    """Reads LoRAs for one pipeline. It remembers where names have led, since most files share them.

    Both methods raise a Failure that names the file, the keys and the fix.
    """

    def __init__(self, info: PipelineInfo) -> None:
        self._info, self._components, self._targets = info, Components(info.components), PipelineTargets(info)
        self._outlines: dict[Hashable, Outline] = {}  # By layout, which the files of one trainer share.

    def outline(self, file: LoraFile) -> Outline:
        """Check a file from its header."""
        if (layout := _layout_of(file)) in self._outlines:
            return self._outlines[layout]
        try:
            entries = checkpoint.read_header(file.path)
        except Failure as failure:
            raise Failure(Reason.LORA_FAILED, f"For the LoRA {file.name}: {failure.message}") from failure
        with _opening(file) as (_, config):
            contents = self._match({e.key: _stand_in(e) for e in entries}, config, file.component)
            outline = Outline(size_of(contents.updates, self._info), contents.skipped, len(entries))
        if layout and layout == _layout_of(file):
            if len(self._outlines) == _LAYOUTS_KEPT:
                del self._outlines[next(iter(self._outlines))]
            self._outlines[layout] = outline
        return outline

    def read(self, file: LoraFile) -> LoraContents:
        with _opening(file) as (opened, config):
            tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
            return self._match(tensors, config, file.component)

    def _match(
        self, tensors: Mapping[str, torch.Tensor], config: PeftConfig, aim: str | None
    ) -> LoraContents:
        layers = minimax_h3.with_stacked_qkv(layers_of(tensors), self._info)
        config.default_to(minimax_h3.header_alpha(config.header, layers, self._info))
        ways = self._components.addresses([layer.name for layer in layers], aim)
        matches = (Match(layers, addresses, self._targets, config) for addresses in ways)
        match = next(matches)
        if match.tally.absent:
            match = max(
                (match, *matches), key=lambda each: len(each.tally.applied) + len(each.tally.misshapen)
            )
        match.tally.check(self._info, self._targets.knows_original_names)
        self._check_is_no_checkpoint(match.updates)
        return LoraContents(match.updates, sorted([*match.tally.absent, *match.tally.repeated]))

    def _check_is_no_checkpoint(self, updates: Sequence[Update]) -> None:
        replaced = {update.place.tensor for update in updates if update.form is Form.REPLACE}
        counts = Counter(component for component, *_ in replaced)
        for component in (each for each in self._info.components if each.name in counts):
            if counts[name := component.name] >= len(list(component.meta_model.parameters())):
                raise BadLora(f"it is a whole {name}, and no LoRA. Name it in model.components.{name}.uri")


def _layout_of(file: LoraFile) -> Hashable | None:
    """All that a file's outline depends on, or None if it cannot be read. Its other metadata is left out."""
    with (
        suppress(OSError, ValueError, TypeError, AttributeError, RecursionError),
        file.path.open("rb") as opened,
    ):
        if (length := int.from_bytes(opened.read(8), "little")) <= _LARGEST_HEADER:
            header = json.loads(opened.read(length))
            config = PeftConfig(file.path, header.pop("__metadata__", None) or {})
            data_bytes = os.fstat(opened.fileno()).st_size - length
            return file.component, config.text, data_bytes, json.dumps(header)
    return None


def _stand_in(entry: checkpoint.Entry) -> torch.Tensor:
    """A tensor of the entry's shape. Matching reads the value of an alpha, and of nothing else."""
    if entry.key.endswith("alpha") and math.prod(entry.shape) == 1:
        return torch.ones(entry.shape, dtype=entry.dtype)
    return torch.empty(entry.shape, dtype=entry.dtype, device="meta")


@contextmanager
def _opening(file: LoraFile) -> Iterator[tuple[Any, PeftConfig]]:
    try:
        with safe_open(file.path, "pt", backend="pread") as opened:
            yield opened, PeftConfig(file.path, opened.metadata() or {})
    except Exception as error:
        why = error if isinstance(error, BadLora) else describe(error)
        raise Failure(Reason.LORA_FAILED, f"{file.name} ({file.path.name}) did not load: {why}.") from error
