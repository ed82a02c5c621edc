"""Groups blocks into buckets. The ring and its simulator both use this, so they always agree."""

from collections.abc import Sequence

# One slot computes and one fills. The third lets copies get ahead, since blocks differ in size and in time.
SLOTS = 3


def make_buckets(sizes: Sequence[int]) -> list[list[int]]:
    """Group one model's streamed blocks, by index. Small neighbours join up to the size of the largest block.

    Copying can then get ahead by as many bytes during small blocks as during large ones. Flux needs that
    lead, because its large blocks have more than twice the bytes for the same compute.
    """
    buckets: list[list[int]] = []
    largest, room = max(sizes, default=0), -1
    for index, size in enumerate(sizes):
        if size > room:
            buckets.append([])
            room = largest
        buckets[-1].append(index)
        room -= size
    return buckets
