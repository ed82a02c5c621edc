"""How long a worker takes to read and pin a checkpoint, and to make its first image."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, Figures, timed
from benchmarks.pipelines import started, streaming_spec
from diffusion_api.report import Stage
from diffusion_worker.platforms.base import Platform

_READERS, _READ_BYTES = 8, 16 * 2**20
# The requests are small, so that the start is timed and not a CPU's arithmetic.
_SMALL: dict[str, Any] = {"defaults": {"size": "32x32"}, "warmup": {"params": {"max_sequence_length": 8}}}


def reading_rates(folder: Path, platform: Platform, rounds: int) -> Iterator[Figures]:
    """The whole Loading stage, beside a parallel read that keeps nothing."""
    files = list(folder.glob("*/*.safetensors"))
    gigabytes = sum(file.stat().st_size for file in files) / 1e9
    yield {"checkpoint, GB": gigabytes}
    for label, uncached in (("from disk", files), ("from the page cache", [])):
        plain, ours = [], []
        for _ in range(rounds):
            _evict(uncached)
            plain.append(gigabytes / timed(lambda: _read(files)))
            _evict(uncached)
            ours.append(gigabytes / _loading_seconds(folder, platform))
        yield {
            f"plain parallel read {label}, GB/s": statistics.median(plain),
            f"reading and pinning {label}, GB/s": statistics.median(ours),
        }


def first_images(folder: Path, accelerator: str, budget: int, rounds: int) -> Iterator[Figures]:
    """From the start of a process to its first image, with the checkpoint on disk."""
    spec = streaming_spec(folder, {"type": accelerator}, **_SMALL).model_dump(mode="json", exclude_unset=True)
    limited = {"accelerator": {"type": accelerator, "memoryBudget": budget}}
    ways = {
        "diffusers with group offload": ("diffusers", spec),
        "worker": ("worker", spec),
        "worker with a budget": ("worker", spec | limited),
    }
    runs = [{label: _first_image(folder, *way) for label, way in ways.items()} for _ in range(rounds)]
    for label in ways:
        seconds, report = sorted((run[label] for run in runs), key=lambda pair: pair[0])[rounds // 2]
        yield {f"first image, {label}, s": seconds}
        yield {f"  {stage}, {label}, s": taken for stage, taken in report.get("stageSeconds", {}).items()}


def _first_image(folder: Path, way: str, spec: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    _evict(list(folder.glob("*/*.safetensors")))
    command = [sys.executable, "-P", "benchmarks/first_image.py", way, json.dumps(spec)]
    began = time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise RuntimeError(f"This made no image: {subprocess.list2cmdline(command)}")
        return time.monotonic() - began, json.loads(line)


def _loading_seconds(folder: Path, platform: Platform) -> float:
    began: dict[str, float] = {}

    def note(report: Any) -> None:
        began.setdefault(report.stage, time.perf_counter())

    with started(streaming_spec(folder, {"type": platform.name}, **_SMALL), platform, note):
        return began[Stage.WARMING_UP] - began[Stage.LOADING]


def _evict(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(files: Sequence[Path]) -> None:
    def read_share(reader: int) -> None:
        buffer = bytearray(_READ_BYTES)
        for path in files:
            starts = range(0, path.stat().st_size, _READ_BYTES)
            with path.open("rb") as file:
                for start in starts[
                    reader * len(starts) // _READERS : (reader + 1) * len(starts) // _READERS
                ]:
                    os.preadv(file.fileno(), [buffer], start)

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read_share, range(_READERS)))
