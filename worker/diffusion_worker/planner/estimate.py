"""How much memory one component needs on one rank.

It is measured on the meta model, and its backend does the sums.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import nn

from diffusion_api.report import ComponentReport
from diffusion_worker.offload.backends import BACKENDS
from diffusion_worker.offload.backends.base import (
    BlockSize,
    ComponentSizes,
    MemoryEstimate,
    NoOffloadBackend,
    OffloadBackend,
)
from diffusion_worker.offload.bundles import SLOTS
from diffusion_worker.offload.param_group import bytes_of, flat_bytes
from diffusion_worker.offload.partition import partition
from diffusion_worker.offload.placement import Placement
from diffusion_worker.weights.host.flat_buffer import expected_bytes
from diffusion_worker.weights.quantized.quantized_weight import linear_weights
from diffusion_worker.weights.weight_plan import dtype_name


@dataclass(frozen=True)
class ComponentEstimate:
    """A component's placement, with the sizes of its weights."""

    placement: Placement
    dtype: torch.dtype
    mapped: bool  # Its weights are read straight from the memory-mapped checkpoint.
    shards: int  # The ranks of a weight group.
    fixed_bytes: int  # The weights outside its blocks.
    blocks: tuple[BlockSize, ...]
    slots: int = SLOTS  # Of the ring, which all components share.
    operand_bytes: int = 0  # Its largest quantised weight, as the plain matrix that a layer multiplies by.

    @classmethod
    def of(
        cls, model: nn.Module, placement: Placement, dtype: torch.dtype, mapped: bool, shards: int
    ) -> Self:
        backend = BACKENDS[placement.mode]
        parts = partition(model, placement, backend.granularity)
        blocks = tuple(
            BlockSize(
                path,
                bytes_of(weights),
                backend.host_bytes(weights, shards),
                flat_bytes(weights),
                expected_bytes([weight.get() for weight in weights]),
            )
            for path, weights in parts.groups.items()
        )
        operand = max((weight.format.operand_bytes(weight) for weight in linear_weights(model)), default=0)
        return cls(placement, dtype, mapped, shards, bytes_of(parts.fixed), blocks, operand_bytes=operand)

    @property
    def backend(self) -> type[OffloadBackend]:
        return BACKENDS[self.placement.mode]

    @property
    def resident_blocks(self) -> list[BlockSize]:
        return [block for block in self.blocks if block.path in self.placement.resident]

    @property
    def offloaded_blocks(self) -> list[BlockSize]:
        return [block for block in self.blocks if block.path not in self.placement.resident]

    @property
    def slot_blocks(self) -> list[BlockSize]:
        """The blocks that need a slot to run: the offloaded ones, and resident ones that stay compressed."""
        return [b for b in self.blocks if b.path not in self.placement.resident or self._stays_compressed(b)]

    @property
    def expected_savings(self) -> int:
        """By how much compression is expected to shrink its offloaded weights."""
        blocks = self.offloaded_blocks if self.placement.compressed else []
        return sum(block.host_bytes - block.compressed_bytes for block in blocks if block.compressed_bytes)

    @property
    def bytes_per_call(self) -> int:
        return max(0, self.memory.bytes_per_call - self.expected_savings)

    @property
    def host_bytes(self) -> int:
        """What its offloaded weights take on the host, for all rank groups together."""
        return sum(block.host_bytes for block in self.offloaded_blocks)

    @cached_property
    def memory(self) -> MemoryEstimate:
        resident = [
            replace(block, device_bytes=block.compressed_bytes or 0)
            if self._stays_compressed(block)
            else block
            for block in self.resident_blocks
        ]
        sizes = ComponentSizes(self.fixed_bytes, resident, self.offloaded_blocks, self.shards, self.slots)
        return self.backend.estimate(sizes)

    def _stays_compressed(self, block: BlockSize) -> bool:
        return self.placement.residents_compressed and block.compressed_bytes is not None

    def with_resident(self, count: int) -> Self:
        return replace(self, placement=self.placement.with_resident(count))

    def report(self, pin: bool) -> ComponentReport:
        """The component's report as it will be once the worker serves."""
        placement, memory = self.placement, self.memory
        return ComponentReport(
            name=placement.name,
            role=placement.role,
            dtype=dtype_name(self.dtype),
            placement=NoOffloadBackend.mode if placement.stays else placement.mode,
            backing="checkpoint_mmap" if self.mapped else "ordinary_loader",
            blocks=0 if self.backend.granularity == "nothing" else len(placement.blocks),
            resident_blocks=len(placement.resident),
            weight_bytes=self.fixed_bytes + sum(block.weight_bytes for block in self.blocks),
            non_block_bytes=self.fixed_bytes,
            resident_bytes=memory.resident_bytes,
            device_bytes=self.fixed_bytes + memory.resident_bytes + memory.peak_loaded_bytes,
            pinned_bytes=memory.pinnable_bytes if pin else 0,
        )
