"""Follows the file that lists a worker's models: the live config, or the manifest of `serve -f`."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from diffusion_api import config, manifests, pins
from diffusion_api.fields import quantity
from diffusion_api.live_config import LiveConfig, ModelEntry
from diffusion_api.manifests.served import Served
from diffusion_api.pins import Pins
from diffusion_api.pool import PoolSpec
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Finding
from diffusion_api.spec import Spec
from diffusion_worker.supervisor.supervisor import Supervisor
from diffusion_worker.supervisor.wanted import Wanted

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
# The first half of a manifest can be a valid one with fewer members, and loading those again takes minutes.
REMOVAL_SECONDS = 2.0


class Reading(NamedTuple):
    """What the file says."""

    models: Mapping[str, Wanted] | None  # None leaves them as they are.
    problem: Failure | None = None  # One that concerns no single model.


class LiveSource(ABC):
    """A file that is read again whenever it has changed. Nothing in it can stop the worker."""

    may_be_half_written: bool

    def __init__(self, path: Path, pool: PoolSpec | None) -> None:
        self._path, self._pool = path, pool
        self._known: dict[str, Wanted] = {}  # By digest, since a large pool's specs take long to validate.
        self._taken: object = None  # The stamp of the file as the supervisor has it.

    def read(self) -> Reading:
        try:
            return self._read()
        except Failure as failure:
            return Reading(None, failure)
        except Exception as error:
            return Reading(None, Failure(Reason.CONFIG_UNREADABLE, f"{self._path}: {describe(error)}"))

    async def follow(self, supervisor: Supervisor) -> None:
        """Runs for as long as the worker does. The file is read on a thread, as its volume may hang."""
        seen: object = None
        seen_at, reading = 0.0, Reading(None)
        while True:
            if (stamp := await asyncio.to_thread(self._stamp)) != seen:
                seen, seen_at, reading = stamp, time.monotonic(), await asyncio.to_thread(self.read)
                is_settled = not self.may_be_half_written
            else:
                removes = reading.models is not None and supervisor.models.keys() - reading.models.keys()
                is_settled = not removes or time.monotonic() - seen_at >= REMOVAL_SECONDS
            if is_settled and seen != self._taken:
                self._taken = seen
                take_up(reading, supervisor)
            await asyncio.sleep(POLL_SECONDS)

    @abstractmethod
    def _read(self) -> Reading: ...

    def _wanted(self, live: LiveConfig) -> dict[str, Wanted]:
        entries = {entry.digest: entry for entry in live.models}
        known = self._known
        self._known = {key: known.get(key) or Wanted.of(entry, self._pool) for key, entry in entries.items()}
        return {entries[digest].name: wanted for digest, wanted in self._known.items()}

    def _stamp(self) -> list[object]:
        """It differs whenever the file does. The file is found by name, since the kubelet swaps a symlink."""
        stamp: list[object] = []
        with suppress(OSError):
            for file in manifests.files_of(str(self._path)):
                stat = Path(file).stat()
                stamp.append((file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return stamp


def take_up(reading: Reading, supervisor: Supervisor) -> None:
    error = Finding.of(reading.problem) if reading.problem else None
    if error and error != supervisor.live_error:
        log.error("%s: %s The worker goes on as it was.", error.reason, error.message)
    supervisor.live_error = error
    if reading.models is not None:
        supervisor.serve(reading.models)


class MountedConfig(LiveSource):
    """The live config in a ConfigMap's volume, which the kubelet replaces in one step."""

    may_be_half_written = False

    def _read(self) -> Reading:
        try:
            text = self._path.read_bytes()
        except FileNotFoundError:  # The operator has no entry for this pod's template, or none yet.
            return Reading(None)
        return Reading(self._wanted(LiveConfig.decode(text)))


class Manifest(LiveSource):
    """A user's file or folder, from which the worker has `started`, with these commits."""

    may_be_half_written = True

    def __init__(self, path: Path, started: Served, commit: str | None, pinned: Pins) -> None:
        super().__init__(path, started.pool)
        self._started, self._commit = started, commit
        self._commits, self._links = pins.by_uri(started.spec.model, pinned), pins.of_links(pinned)

    def reading_of(self, served: Served) -> Reading:
        started = self._started
        if bool(served.pool) != bool(started.pool):
            raise Failure(Reason.RESTART_NEEDED, f"{started.name} in {self._path} is now of another kind.")
        if not served.pool:  # The flags' commits stay with their URIs, wherever those move in the list.
            pinned = pins.of_model(served.spec.model, self._commits, self._links)
            entry = ModelEntry.of(served.name, served.spec, self._commit, pinned)
            return Reading(self._wanted(LiveConfig(models=(entry,))))
        refused = {name: Wanted(failure) for name, failure in served.refused.items()}
        problem = None
        if _read_by_a_worker(served) != _read_by_a_worker(started):
            problem = Failure(Reason.RESTART_NEEDED, f"The pool's own settings in {self._path} have changed.")
        return Reading(self._wanted(served.live_config) | refused, problem)

    def _read(self) -> Reading:
        return self.reading_of(manifests.load_served(str(self._path), self._started.name or None))


def memory_limit(pods: Spec) -> int | None:
    """That of a manifest. In a cluster, the pod's cgroup gives it."""
    limit = pods.resources.limits.memory
    return None if limit is None else int(quantity(limit))


def _read_by_a_worker(pool: Served) -> object:
    return config.fields_of(pool.spec), memory_limit(pool.spec)
