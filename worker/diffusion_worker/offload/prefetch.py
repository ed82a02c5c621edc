"""Predicts which blocks run next, so that they can be copied early. A wrong prediction only costs time."""

from collections.abc import Sequence

_MAX_VISITS = 4096  # How many visits to one block are remembered for one request.


class PrefetchPredictor:
    """Learns the order in which blocks run, and predicts it by two rules.

    While a request runs its blocks in the same order as the last request, it is expected to continue that
    way. This predicts what happens only once in a request, such as the change from the encoder to the DiT, or
    from one DiT to another.

    Otherwise, a block is expected to be followed by the block that followed it most recently. This suits a
    request that has more steps, or that skips blocks. `successors` holds the initial guess for each block.
    """

    def __init__(self, successors: Sequence[int]) -> None:
        self._latest = list(successors)
        # For each block, its successor at each visit: in the last request, and in this one.
        self._before: list[list[int]] = [[] for _ in successors]
        self._now: list[list[int]] = [[] for _ in successors]
        self._current: int | None = None
        self.first = 0  # The block that the latest request began with.

    def visit(self, block: int) -> None:
        current, self._current = self._current, block
        if current is None:
            self.first = block
        elif current != block:
            self._latest[current] = block
            if len(self._now[current]) < _MAX_VISITS:
                self._now[current].append(block)

    def finish(self) -> None:
        """The request has ended, and the next is expected to begin as it did."""
        if self._current is not None:
            self._now[self._current].append(self.first)
            self._before, self._now, self._current = self._now, [[] for _ in self._now], None

    def starting_at(self, block: int | None, count: int) -> list[int]:
        """This block and those expected after it: at most `count`, all different.

        None stands for the block that is expected next.
        """
        if block is None:
            block = self.first if self._current is None else self._after(self._current)
        blocks = [block]
        while len(blocks) < count and (block := self._after(block)) not in blocks:
            blocks.append(block)
        return blocks

    def _after(self, block: int) -> int:
        before, now = self._before[block], self._now[block]
        visit = len(now)
        repeating = visit < len(before) and (not now or now[-1] == before[visit - 1])
        return before[visit] if repeating else self._latest[block]


def merged(predictions: Sequence[Sequence[int]], position: int, count: int) -> list[int]:
    """The first `count` blocks that the interleaver's sweep from `position` reaches for several lanes."""
    blocks: list[int] = []
    while len(blocks) < count and (predictions := [each for each in predictions if each]):
        position = min((each[0] < position, each[0]) for each in predictions)[1]
        if position in blocks:
            break
        blocks.append(position)
        predictions = [each[1:] if each[0] == position else each for each in predictions]
    return blocks
