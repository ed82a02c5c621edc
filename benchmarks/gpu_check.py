"""make gpu-check: all that needs a GPU, in one run that downloads nothing.

It runs the engine's tests on the device, times a Flux-shaped model, and writes one JSON file. With
`--accelerator emulated` it rehearses the same code on the CPU with a small model.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import streaming
from diffusion_api.reasons import Failure
from diffusion_api.spec import Accelerator
from diffusion_worker.platforms.registry import open_platform

ROOT = Path(__file__).parent.parent
_ROW = (
    "{imageTokens:6} tokens, {residentBlocks} resident, pinned {pinned!s:5}: "
    "compute {residentSeconds:.3f} s, transfer {transferSeconds:.3f} s, "
    "step {stepSeconds:.3f} s = {stepOverBound:.3f} of the bound"
)
_TEST_SECONDS = 300  # Leaves three of the eight minutes for the timing.


def run_tests(accelerator: str) -> dict[str, Any]:
    started = time.monotonic()
    options = ["-q", "--tb=short", "-m", "device", f"--accelerator={accelerator}", "-p", "no:cacheprovider"]
    # The zoo comes last, so that a slow machine still reports on the engine.
    files = [f"tests/worker/test_{name}.py" for name in ("platforms", "engine", "ordering", "zoo")]
    # TF32 convolutions differ from run to run by more than the tests allow.
    env = os.environ | {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1"}
    if find_spec("xdist") and (workers := min(4, len(os.sched_getaffinity(0)) // 2)) > 1:
        options.append(f"--numprocesses={workers}")
    code = None
    with subprocess.Popen([sys.executable, "-m", "pytest", *options, *files], cwd=ROOT, env=env) as tests:
        try:
            code = tests.wait(_TEST_SECONDS)
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # So that it prints the failures that it has.
            with suppress(subprocess.TimeoutExpired):
                tests.wait(20)
            tests.kill()
    return {"passed": code == 0, "timedOut": code is None, "seconds": time.monotonic() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check.json"))
    parser.add_argument("--skip-tests", action="store_true", help="Only time the model.")
    arguments = parser.parse_args()
    try:
        platform = open_platform(Accelerator(type=arguments.accelerator))
    except Failure as failure:
        advice = "Set PYTHON to one with a GPU build of torch, or rehearse: ARGS='--accelerator emulated'"
        sys.exit(f"{failure} {advice}")
    result: dict[str, Any] = {
        "platform": platform.name,
        "device": platform.device_name,
        "torch": torch.__version__,
    }

    def save(**figures: Any) -> None:
        result.update(figures)
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(json.dumps(result, indent=2) + "\n")

    save(tests=None if arguments.skip_tests else run_tests(arguments.accelerator))
    shape = streaming.CPU if platform.device.type == "cpu" else streaming.GPU
    save(flux=streaming.compare(streaming.build(shape), shape, platform))
    rate = result["flux"]["linkBytesPerSecond"] / 1e9
    print(f"{platform.device_name} ({platform.name}): the link moves {rate:.1f} GB/s")
    for row in result["flux"]["rows"]:
        print(_ROW.format(**row))
    print(f"Wrote {arguments.output}")
    if not all(row["relativeError"] <= 1e-4 and not row["fallbacks"] for row in result["flux"]["rows"]):
        sys.exit("A streamed run fell back, or differs from the resident one.")
    if result["tests"] and not result["tests"]["passed"]:
        sys.exit("The tests did not pass.")


if __name__ == "__main__":
    main()
