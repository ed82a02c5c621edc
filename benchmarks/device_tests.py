"""The part of `make gpu-check` that runs the tests on the device."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks import pytest_results
from benchmarks.common import ROOT, CheckFailed

ENGINE = ("platforms", "offload_manager", "ordering", "staging")
MEMORY = ("budget", "store")
MODEL = ("zoo",)
_SECONDS = 300


def run(modules: Iterable[str], accelerator: str, results: Path) -> None:
    """Run the tests of these modules that take a device. `results` gets a line for each."""
    options = [
        "-v",
        "--tb=short",
        "--no-header",
        "-m",
        "device",
        f"--accelerator={accelerator}",
    ]
    options += ["-p", "no:cacheprovider", "-p", pytest_results.__name__]
    if find_spec("xdist") and (workers := min(8, len(os.sched_getaffinity(0)) // 2)) > 1:
        options.append(f"--numprocesses={workers}")
    files = [str(next(ROOT.glob(f"tests/worker/**/test_{name}.py")).relative_to(ROOT)) for name in modules]
    env = os.environ | {
        "NVIDIA_TF32_OVERRIDE": "0",  # TF32 convolutions vary by more than the tests allow.
        "OMP_NUM_THREADS": "1",
        pytest_results.FILE_VARIABLE: str(results.resolve()),
    }
    with subprocess.Popen([sys.executable, "-m", "pytest", *options, *files], cwd=ROOT, env=env) as tests:
        try:
            code = tests.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # So that it ends the processes that it started.
            with suppress(subprocess.TimeoutExpired):
                tests.wait(20)
            tests.kill()
            raise CheckFailed(f"The tests were stopped after {_SECONDS} seconds.") from None
    if code:
        raise CheckFailed(f"pytest exited with {code}. See {results}.")


def feature_modules() -> list[str]:
    """The remaining test modules that have a test which takes a device.

    Modules without one are left out, since they may import what a GPU machine lacks.
    """
    takes_device = re.compile(r"def test_\w+\([^)]*\baccelerator\b")
    files = [file for file in ROOT.glob("tests/worker/**/test_*.py") if takes_device.search(file.read_text())]
    modules = {file.stem.removeprefix("test_") for file in files}
    return sorted(modules - {*ENGINE, *MEMORY, *MODEL})
