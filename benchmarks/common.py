"""Code that several benchmarks share."""

import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
Figures = dict[str, float]


class CheckFailed(Exception):
    """A check of `make gpu-check` ran, and its result is wrong."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, env=env, stderr=log or subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def seconds_until(check: Callable[[], object], every: float = 0.01, most: float = 600) -> float:
    started = time.perf_counter()
    while time.perf_counter() < started + most:
        try:
            if check():
                return time.perf_counter() - started
        except httpx.TransportError:
            pass
        time.sleep(every)
    raise TimeoutError(f"{check.__name__} did not hold within {most} s")


def metric(client: httpx.Client, name: str) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(works: Mapping[str, Callable[[], object]], rounds: int = 7) -> Figures:
    """The seconds of each work. They take turns, so that a slow moment falls on all of them."""
    timings = [{name: timed(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in timings) for name in works}


def p95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def peak_megabytes(pid: int) -> float:
    """The most resident memory that a process has had."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6
