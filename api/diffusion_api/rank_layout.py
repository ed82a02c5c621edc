"""How a pod's ranks are arranged: data x tensor x context.

A *rank group* is the ranks that run one request together. There are `data` of them, and each splits the DiT's
layers `tensor` ways and its tokens `context` ways. A *weight group* is the ranks that hold the same weights.
They share one copy in host memory, and gather blocks from one another. There are `tensor` of them.

With all three sizes at 2:

    rank             0 1 2 3 4 5 6 7
    rank group       0 0 0 0 1 1 1 1
    context rank     0 0 1 1 0 0 1 1
    tensor rank      0 1 0 1 0 1 0 1    which is also the number of its weight group
    weight rank      0 0 1 1 2 2 3 3    its place in that group
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankLayout:
    """The three sizes of `spec.parallel`, and the groups of ranks that follow from them."""

    data: int = 1
    tensor: int = 1
    context: int = 1

    @property
    def ranks(self) -> int:
        """The ranks of the pod. Each has one device."""
        return self.data * self.rank_group_size

    @property
    def rank_group_size(self) -> int:
        return self.tensor * self.context

    @property
    def weight_group_size(self) -> int:
        return self.data * self.context

    @property
    def splits_requests(self) -> bool:
        """Whether several ranks run each request, so that none of them may decide anything alone."""
        return self.rank_group_size > 1

    @property
    def rank_groups(self) -> list[range]:
        return _runs(self.ranks, self.rank_group_size)

    @property
    def weight_groups(self) -> list[range]:
        return [range(first, self.ranks, self.tensor) for first in range(self.tensor)]

    @property
    def tensor_groups(self) -> list[range]:
        """The ranks that split the same tokens' layers between them."""
        return _runs(self.ranks, self.tensor)

    @property
    def context_groups(self) -> list[range]:
        """The ranks that split one request's tokens between them, and hold the same weights."""
        return [group[first :: self.tensor] for group in self.rank_groups for first in range(self.tensor)]

    def rank_group_of(self, rank: int) -> int:
        return rank // self.rank_group_size


def _runs(count: int, size: int) -> list[range]:
    return [range(first, first + size) for first in range(0, count, size)]
