"""Works out one order of collectives from what every rank group needs. All ranks get the same result."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

# The blocks of one model that a rank is about to run, in order. It is empty if the rank needs none.
Need = tuple[int, ...]
NO_BLOCKS: Need = (-1,)  # The need of a rank that is about to issue collectives of its own, and no more.


class Round(NamedTuple):
    """The blocks to gather in one round, and for each rank group whether they meet its need."""

    blocks: list[int]
    served: list[bool]


def is_subsequence(short: Need, long: Need) -> bool:
    """Whether `short` is `long` with some blocks left out."""
    rest = iter(long)
    return all(block in rest for block in short)


def common_need(needs: Sequence[Need]) -> Need:
    """What a rank group needs, given its ranks' needs. That is nothing until they have all asked."""
    if not all(needs):
        return ()
    if len(set(needs)) > 1:
        raise RuntimeError("The ranks of a rank group are about to run different blocks.")
    return needs[0]


def schedule(needs: Sequence[Need], owners: Sequence[str], round_number: int) -> Round:
    """Schedule one round. A rank group that is not served asks again in the next.

    A model is gathered once, however many ranks run it. Several models alternate block by block, so that
    their ranks compute side by side.
    """
    orders: dict[str, Need] = {}
    # Rotate which rank comes first, so that if ranks need different orders of one model, each is served in
    # turn.
    first = round_number % len(needs)
    for need in filter(None, [*needs[first:], *needs[:first]]):
        if need != NO_BLOCKS and is_subsequence(orders.get(owners[need[0]], ()), need):
            orders[owners[need[0]]] = need
    blocks = [block for row in zip_longest(*orders.values()) for block in row if block is not None]
    served = [
        need == NO_BLOCKS or (bool(need) and is_subsequence(need, orders[owners[need[0]]])) for need in needs
    ]
    return Round(blocks, served)
