"""Notices writes to the files that a running model reads its weights from.

A checkpoint file has changed if its size or modification time has. That test does not work for an entry of
the host store: every worker that attaches to an entry updates its times, and a write through a memory mapping
may not. So an entry is verified by its checksums: all at once when its times change, and continuously, a
little at a time, in the background.
"""

import os
import threading
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.protocol import WeightFile

SCRUB_BYTES = 16 * 2**20  # How much of the entries is reread at each check and after each pause.
SCRUB_PAUSE_SECONDS = 0.125
_READ_BYTES = 2**20


class Range(NamedTuple):
    """Where one flat buffer lies in an entry of the host store, and the CRC-32 that it should have."""

    start: int
    size: int
    checksum: int


class Stamp(NamedTuple):
    """A file's size, mtime and ctime. Comparing two stamps shows whether the file was touched."""

    size: int
    modified: int
    changed: int


def stamp_of(descriptor: int) -> Stamp:
    stat = os.fstat(descriptor)
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(eq=False)
class MappedEntry:
    """An open entry of the host store. `stamp` was taken just before its checksums last matched."""

    path: Path
    descriptor: int
    ranges: Sequence[Range]
    stamp: Stamp

    def verify_if_touched(self) -> None:
        if (stamp := stamp_of(self.descriptor)) == self.stamp:
            return
        if stamp.size != self.stamp.size:
            raise self._changed(f"its size went from {self.stamp.size} to {stamp.size} bytes")
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(lambda part: sum(self.verifying(part)), self.ranges))
        self.stamp = stamp

    def verifying(self, part: Range) -> Iterator[int]:
        """Verify one range's checksum, and yield the size of each read so that the caller can pause.

        It reads the file and not the mapping, where a truncated file would raise SIGBUS.
        """
        start, size, expected = part
        checksum = 0
        for done in range(0, size, _READ_BYTES):
            try:
                chunk = os.pread(self.descriptor, min(_READ_BYTES, size - done), start + done)
            except OSError as error:
                raise self._changed(f"it cannot be read ({error.strerror})") from None
            checksum = zlib.crc32(chunk, checksum)
            yield len(chunk)
        if checksum != expected:
            raise self._changed(f"the {size} bytes from byte {start} no longer match their checksum")

    def _changed(self, how: str) -> Failure:
        message = f"The host store's entry {self.path} changed while in use: {how}. A restart rebuilds it."
        return Failure(Reason.CHECKPOINT_CHANGED, message)


class FileWatch:
    """Watches the checkpoint files and store entries that stay mapped, since a write changes the model.

    It holds the files open. Replacing or deleting one leaves the mapping as it was, so that does not count as
    a change.
    """

    def __init__(self, paths: list[Path], entries: Sequence[MappedEntry] = ()) -> None:
        self._files = [path.open("rb") for path in paths]
        self._stamps = self._stamp()
        self.store_files = tuple(
            WeightFile(entry.path, os.fstat(entry.descriptor).st_ino, entry.stamp.size, None)
            for entry in entries
        )
        self._scrubber = _Scrubber(list(entries)) if entries else None

    def _stamp(self) -> list[tuple[int, int]]:
        return [stamp_of(file.fileno())[:2] for file in self._files]

    def keep_only(self, paths: Collection[Path]) -> None:
        """Stop watching the other checkpoint files, whose weights have been copied since."""
        self.check()
        for file in (file for file in self._files if Path(file.name) not in paths):
            file.close()
        self._stamps = [
            stamp for file, stamp in zip(self._files, self._stamps, strict=True) if not file.closed
        ]
        self._files = [file for file in self._files if not file.closed]

    def check(self) -> None:
        for file, before, now in zip(self._files, self._stamps, self._stamp(), strict=True):
            if before != now:
                raise Failure(Reason.CHECKPOINT_CHANGED, f"{file.name} was written to after it was loaded.")
        if self._scrubber and (failure := self._scrubber.inspect()):
            raise failure

    def close(self) -> None:
        if self._scrubber:
            self._scrubber.close()
        for file in self._files:
            file.close()


class _Scrubber:
    """Verifies the entries' checksums over and over, on its own thread and at each call of `inspect`."""

    def __init__(self, entries: Sequence[MappedEntry]) -> None:
        self._entries = entries
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._round = self._reads()
        self._failure: Failure | None = None
        self._thread = threading.Thread(target=self._run, name="scrubber", daemon=True)
        self._thread.start()

    def inspect(self) -> Failure | None:
        """Verify the next few ranges of bytes, and return any damage that has been found so far."""
        with self._lock:
            try:
                for entry in self._entries:
                    entry.verify_if_touched()
                self._advance()
            except Failure as failure:
                self._failure = self._failure or failure
            return self._failure

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(SCRUB_PAUSE_SECONDS) and not self.inspect():
            pass

    def _advance(self) -> None:
        done = 0
        for size in self._round:
            if (done := done + size) > SCRUB_BYTES:
                return
        self._round = self._reads()

    def _reads(self) -> Iterator[int]:
        return (size for entry in self._entries for part in entry.ranges for size in entry.verifying(part))
