"""The ranks of one pod, and their torch.distributed process groups.

`RankLayout` defines the groups. Weights and activations go over the platform's collective backend, and
everything else over Gloo. Nothing here times out, because the supervisor watches for progress.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from diffusion_api.rank_layout import RankLayout
from diffusion_api.reasons import Failure
from diffusion_worker.compat import torch_compat
from diffusion_worker.distributed.lockstep import GroupLockstep, Lockstep
from diffusion_worker.platforms.base import Platform

T = TypeVar("T")
_NEVER = timedelta(days=3650)
_CONNECTING_BYTES = (2**20, 64 * 2**20)  # About as large as a small and a large block of weights.


class ParallelState:
    """This rank's place among the pod's ranks, and the collectives between them.

    The constructor makes no process group, which suits a single rank or a plan. Use `join` for several ranks.
    """

    weight_group: Any = None
    tensor_group: Any = None
    context_group: Any = None  # It also takes tensors on the host, over Gloo.
    _schedule_group: Any = None  # All ranks, over Gloo, for `all_gather_ints`.

    def __init__(self, layout: RankLayout | None = None, rank: int = 0) -> None:
        self.layout, self.rank = layout or RankLayout(), rank
        self.lockstep = Lockstep()
        # A background thread reports its failure here, since it has no caller to raise to.
        self.on_failure: Callable[[Failure], None] = lambda _: None

    @property
    def world_size(self) -> int:
        return self.layout.ranks

    @property
    def weight_rank(self) -> int:
        return self._place_in(self.layout.weight_groups)

    @property
    def tensor_rank(self) -> int:
        return self._place_in(self.layout.tensor_groups)

    @property
    def leads_rank_group(self) -> bool:
        """Whether this is the rank that reports its rank group's progress and sends its output."""
        return self._place_in(self.layout.rank_groups) == 0

    @classmethod
    def join(cls, rank: int, layout: RankLayout, rendezvous: str, platform: Platform) -> "ParallelState":
        """Create the process groups. It returns once every rank has joined.

        `rendezvous` is the path of a new file that the ranks share. It may be empty for a single rank.
        """
        state, backend = cls(layout, rank), platform.collective_backend
        if not rendezvous:
            return state
        store = dist.FileStore(rendezvous, layout.ranks)  # type: ignore[attr-defined]
        store.set_timeout(_NEVER)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=layout.ranks, timeout=_NEVER)
        state._schedule_group = dist.new_group(backend="gloo", timeout=_NEVER)
        if layout.weight_group_size > 1 or layout.tensor == 1:
            state.weight_group = _own_group(layout.weight_groups, backend)
        if layout.tensor > 1:
            state.tensor_group = _own_group(layout.tensor_groups, backend)
        if layout.context > 1:
            # diffusers exchanges token counts on the host, if the backend's name has "cpu" in it.
            backends = {"cpu": "gloo", platform.device.type: backend}
            state.context_group = _own_group(layout.context_groups, ",".join(map(":".join, backends.items())))
        if layout.splits_requests:
            state.lockstep = GroupLockstep(
                rank,
                layout.rank_groups[layout.rank_group_of(rank)],
                _own_group(layout.rank_groups, "gloo"),
                list(filter(None, (state.tensor_group, state.context_group))),
                rendezvous,
                lambda failure: state.on_failure(failure),  # The rank sets it later.
            )
        with platform.connecting():
            state.connect(platform)
        return state

    def connect(self, platform: Platform) -> None:
        """Use each group as requests will, so that its buffers exist before the memory budget is spent.

        NCCL connects and allocates for each algorithm at its first use, and chooses the algorithm by the
        collective and its size. Gloo has no buffers on the device.
        """
        layout = self.layout
        for group in filter(None, (self.weight_group, self.tensor_group, self.context_group)):
            dist.all_reduce(torch.zeros(1, device=platform.device), group=group)
        for size in () if platform.collective_backend == "gloo" else _CONNECTING_BYTES:
            whole = torch.zeros(size // 4 // layout.ranks * layout.ranks, device=platform.device)
            if layout.weight_group_size > 1:
                self.all_gather_shards(whole)
            if layout.tensor > 1:
                dist.all_reduce(whole, group=self.tensor_group)
            if layout.context > 1:
                dist.all_to_all_single(torch.empty_like(whole), whole, group=self.context_group)
                torch_compat.all_gather(whole, whole.chunk(layout.context)[0].clone(), self.context_group)
            del whole
        platform.check()
        platform.release_cached()

    def of_weight_group(self, values: Sequence[T]) -> list[T]:
        """Out of every rank's value, those of the ranks that hold the same weights as this one."""
        return [values[rank] for rank in self.layout.weight_groups[self.tensor_rank]]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value. Only the main thread may call this, and only while starting."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Wait for every rank. Only the main thread may call this, and only while starting."""
        self.all_gather_object(None)

    def all_gather_ints(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers. The lists must be equally long. Only the communication thread calls this."""
        everyone = torch.empty(self.world_size * len(numbers), dtype=torch.int32)
        torch_compat.all_gather(everyone, torch.tensor(numbers, dtype=torch.int32), self._schedule_group)
        return everyone.view(self.world_size, -1).tolist()

    def all_gather_shards(self, whole: torch.Tensor) -> None:
        """Fill in the other ranks' shards of `whole`, which has an equal one for each of the weight group."""
        own = whole.chunk(self.layout.weight_group_size)[self.weight_rank]
        torch_compat.all_gather(whole, own, self.weight_group)

    def _place_in(self, groups: Sequence[range]) -> int:
        return next(group.index(self.rank) for group in groups if self.rank in group)


def _own_group(groups: Sequence[range], backend: str) -> Any:
    return dist.new_subgroups_by_enumeration([list(group) for group in groups], _NEVER, backend)[0]
