"""Reads a checkpoint into the page cache while the ranks are still importing their libraries."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from diffusion_worker.host import host_memory

READERS = 8  # Disks and network file systems reach their rate only with several reads under way.
_RANGE_BYTES = 64 * 2**20


class ReadAhead:
    """Reads files on threads of its own. It only saves time, so it leaves any error to the loader."""

    def __init__(self) -> None:
        self._ranges: SimpleQueue[tuple[Path, int]] = SimpleQueue()
        self._stopped = False

    def start(self, paths: Sequence[Path]) -> list[threading.Thread]:
        """Read no more than half of the free memory, or the pinned copy would push it out before its use."""
        most = host_memory.room().free // 2 // _RANGE_BYTES
        for _, part in zip(range(most), _ranges_of(paths), strict=False):
            self._ranges.put(part)
        threads = [
            threading.Thread(target=self._read, name="read-ahead", daemon=True) for _ in range(READERS)
        ]
        for thread in threads:
            thread.start()
        return threads

    def stop(self) -> None:
        self._stopped = True

    def _read(self) -> None:
        with suppress(Empty, OSError), Path(os.devnull).open("wb") as nowhere:
            while not self._stopped:
                path, start = self._ranges.get_nowait()
                with path.open("rb") as file:
                    os.sendfile(nowhere.fileno(), file.fileno(), start, _RANGE_BYTES)


def _ranges_of(paths: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    for path in paths:
        with suppress(OSError):
            yield from ((path, start) for start in range(0, path.stat().st_size, _RANGE_BYTES))
