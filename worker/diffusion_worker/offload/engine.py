"""One call puts models' weights where their placements say, and returns what undoes it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.offload.bundle import Bundle, Usage, assign
from diffusion_worker.offload.division import Group, divide, size_of
from diffusion_worker.offload.link import Link
from diffusion_worker.offload.order import Order
from diffusion_worker.offload.placement import Placement
from diffusion_worker.offload.ring import Ring, ring_bytes
from diffusion_worker.offload.turns import Turns
from diffusion_worker.offload.undo import transaction, wrap
from diffusion_worker.platforms.base import Platform
from diffusion_worker.weights.parcel import can_pack
from diffusion_worker.weights.pinning import Pinner, return_freed_memory

_ENTRY_METHODS = ("forward", "encode", "decode")  # No pipeline calls a VAE's forward.


@dataclass
class _Weights:
    """All bundles, by what is done with them."""

    resident: list[Bundle] = field(default_factory=list)
    streamed: list[tuple[nn.Module, Bundle]] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)
    turns: dict[str, list[Bundle]] = field(default_factory=dict)
    moving: list[tuple[str, Bundle]] = field(default_factory=list)


class Engine:
    """The engine takes the weights out of the models: after `close`, or a failed start, load fresh ones.

    `pin_budget` is the most bytes to pin, or None for no limit. With `pin` off, all weights are staged.
    """

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        placements: Sequence[Placement],
        platform: Platform,
        pin: bool = True,
        pin_budget: int | None = None,
    ) -> None:
        self.usage = {placement.name: Usage() for placement in placements}
        self.fallbacks: list[Failure] = []
        self.ring: Ring | None = None
        self.ring_bytes = 0
        self._platform = platform
        self._turns: Turns | None = None
        with transaction() as undo:
            undo.callback(platform.release_cached)
            weights = _Weights()
            for placement in placements:
                self._take(models[placement.name], placement, weights, undo)
            # Device memory comes first: it is the likeliest to be short, and pinning is slow.
            ring_memory = self._lay_arena(weights)
            if pin:
                self._pin(weights, pin_budget, undo)
            self._staged = {name for name, bundle in weights.moving if not bundle.parcel.pinned}
            if weights.moving:
                link = self._open_link(weights, ring_memory, undo)
                self._stream(weights, ring_memory, link, undo)
                self._take_turns(models, placements, weights, link, undo)
            self._undo = undo

    def finish(self) -> None:
        """Call after each request, whether or not it succeeded."""
        if self._turns:
            self._turns.finish()
        if self.ring:
            self.ring.finish()

    def reads_source(self, name: str) -> bool:
        """Whether some of a component's weights are still read from where its loader left them."""
        return name in self._staged

    def close(self) -> None:
        self._undo.close()

    def _take(self, model: nn.Module, placement: Placement, weights: _Weights, undo: ExitStack) -> None:
        usage, division = self.usage[placement.name], divide(model, placement)
        usage.non_block = size_of(division.fixed)
        usage.weight = usage.non_block + sum(map(size_of, division.moving.values()))
        undo.callback(_forget, division.fixed)
        self._upload(division.fixed)
        first = len(weights.streamed)
        for path, group in division.moving.items():
            bundle = Bundle(group, usage, self._platform.device)
            undo.callback(bundle.close)
            if path in placement.resident:
                weights.resident.append(bundle)
                continue
            weights.moving.append((placement.name, bundle))
            if placement.mode == "turns":
                weights.turns.setdefault(placement.name, []).append(bundle)
            else:
                weights.streamed.append((model.get_submodule(path), bundle))
                weights.successors.append(len(weights.streamed))
        if placement.role == "dit" and len(weights.streamed) > first:
            weights.successors[-1] = first  # A DiT runs again for the next step.

    def _upload(self, group: Group) -> None:
        for places in group:
            tensor = places[0][0][places[0][1]]
            moved = self._platform.upload(tensor) if can_pack(tensor) else tensor.to(self._platform.device)
            if isinstance(tensor, nn.Parameter) and not isinstance(moved, nn.Parameter):
                moved = nn.Parameter(moved, requires_grad=False)
            assign([(table, name, moved) for table, name in places])
        return_freed_memory()

    def _lay_arena(self, weights: _Weights) -> torch.Tensor:
        """Allocate the arena, fill its resident blocks, and return the rest of it for the ring."""
        self.ring_bytes = ring_bytes([bundle.parcel.size for _, bundle in weights.streamed])
        sizes = [bundle.parcel.size for bundle in weights.resident]
        arena = self._platform.allocate(sum(sizes) + self.ring_bytes)
        for bundle, memory in zip(weights.resident, arena[: sum(sizes)].split(sizes), strict=True):
            bundle.parcel.fill(memory)
            bundle.parcel.drop()
            bundle.usage.resident += bundle.parcel.weight_bytes
            assign(bundle.at(memory))
        return arena[sum(sizes) :]

    def _pin(self, weights: _Weights, budget: int | None, undo: ExitStack) -> None:
        pinner = Pinner(self._platform, budget, undo)
        # The DiT's blocks are copied at every step, and the encoders' once a request: so from the end.
        for name, bundle in reversed(weights.moving):
            pinner.pin(bundle.parcel, name)
            bundle.usage.pinned += bundle.parcel.size if bundle.parcel.pinned else 0
        self.fallbacks += pinner.fallbacks()

    def _open_link(self, weights: _Weights, ring_memory: torch.Tensor, undo: ExitStack) -> Link:
        undo.callback(lambda _: None, ring_memory)  # Held until the link has drained.
        link = Link(self._platform, [b.parcel for _, b in weights.moving if not b.parcel.pinned], undo)
        if link.refusal:
            message = f"The staging buffers are not pinned: the driver said: {link.refusal}."
            self.fallbacks.append(Failure(Reason.PINNING_FAILED, message))
        return link

    def _stream(self, weights: _Weights, memory: torch.Tensor, link: Link, undo: ExitStack) -> None:
        if not weights.streamed:
            return
        order = Order([block % len(weights.streamed) for block in weights.successors])
        self.ring = Ring([bundle for _, bundle in weights.streamed], order, memory, link, self._platform)
        undo.callback(self.ring.close)
        for index, (module, _) in enumerate(weights.streamed):
            wrap(module, "forward", partial(self.ring.around, index), undo)
        self.ring.finish()

    def _take_turns(
        self,
        models: Mapping[str, nn.Module],
        placements: Sequence[Placement],
        weights: _Weights,
        link: Link,
        undo: ExitStack,
    ) -> None:
        if not weights.turns:
            return
        self._turns = Turns(weights.turns, link, self._platform)
        for placement in placements:
            # A helper that stays on the device, such as a ControlNet, runs within the DiT's turn.
            if placement.role != "other" or placement.mode == "turns":
                for method in filter(partial(hasattr, models[placement.name]), _ENTRY_METHODS):
                    wrap(models[placement.name], method, partial(self._turns.around, placement.name), undo)


def _forget(group: Group) -> None:
    for places in group:
        for table, name in places:
            table[name] = None
