"""make gpu-check: all that needs a GPU, in one run that downloads nothing.

It runs the engine's tests on the device, times Flux- and Wan-shaped models beside other offloaders, runs
AllGather on every device, and writes a JSON file and a profiler trace. With `--accelerator emulated` it
rehearses the same code on the CPU with small models.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import gathering, models, peers, streaming
from diffusion_api.reasons import Failure
from diffusion_api.spec import Accelerator
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.registry import open_platform

ROOT = Path(__file__).parent.parent
_ROW = (
    "{imageTokens:6} tokens, {residentBlocks} resident, pinned {pinned!s:5}: "
    "compute {residentSeconds:.3f} s, transfer {transferSeconds:.3f} s, "
    "step {stepSeconds:.3f} s = {stepOverBound:.3f} of the bound"
)
_PEER = (
    "{imageTokens:6} tokens, {residentBlocks} resident, {offloader}: {stepSeconds:.3f} s in {peakBytes} bytes"
)
_PEER_FAILED = "{offloader} failed: {error}"
_TESTED = ("platforms", "engine", "ordering", "budget", "store", "compile", "ranks", "caches", "zoo")
_TEST_SECONDS = 300


def run_tests(accelerator: str) -> dict[str, Any]:
    started = time.monotonic()
    options = ["-q", "--tb=short", "-m", "device", f"--accelerator={accelerator}", "-p", "no:cacheprovider"]
    # The zoo comes last, so that a slow machine still reports on the engine.
    files = [f"tests/worker/test_{name}.py" for name in _TESTED]
    # TF32 convolutions differ from run to run by more than the tests allow.
    env = os.environ | {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1"}
    if find_spec("xdist") and (workers := min(8, len(os.sched_getaffinity(0)) // 2)) > 1:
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


def time_model(shape: models.Shape, platform: Platform, rounds: int) -> dict[str, Any]:
    model, settings = models.build(shape), [(0, True), (shape.blocks // 3, True), (0, False)]
    rows = list(streaming.compare(model, shape, platform, settings, rounds))
    print(f"{shape.family}: the link moves {rows[0]['linkBytesPerSecond'] / 1e9:.1f} GB/s")
    print("\n".join(_ROW.format(**row) for row in rows))
    return {"weightBytes": sum(weight.nbytes for weight in model.parameters()), "rows": rows}


def time_peers(shape: models.Shape, platform: Platform, rounds: int) -> list[dict[str, Any]]:
    rows = list(peers.beside(models.build(shape), shape, platform, rounds))
    print("\n".join((_PEER_FAILED if "error" in row else _PEER).format(**row) for row in rows), flush=True)
    return rows


def trace(shape: models.Shape, platform: Platform, path: Path) -> None:
    """Two streamed steps, for Perfetto or chrome://tracing."""
    dit, engine = models.under_engine(models.build(shape), platform, "streamed")
    given = models.inputs(shape, shape.image_tokens[-1], platform.device)
    with closing(engine), torch.no_grad():
        dit(**given)
        with torch.profiler.profile() as profiler:
            streaming.in_turns([lambda: dit(**given)], platform, 1, 2)
    profiler.export_chrome_trace(str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check.json"))
    parser.add_argument("--skip-tests", action="store_true", help="Only time the models.")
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
    rehearsing = platform.device.type == "cpu"
    shapes, rounds = (models.REHEARSAL, 1) if rehearsing else (models.GPU, 2)
    print(f"{platform.device_name} ({platform.name})")
    for shape in shapes:
        save(**{shape.family: time_model(shape, platform, rounds)})
    tiny = models.build(models.TINY)
    save(steadyCalls=streaming.steady_calls(tiny, models.TINY, platform))
    trace(shapes[0], platform, trace_file := arguments.output.with_suffix(".trace.json"))
    platform.release_cached()
    ranks = 1 if rehearsing else platform.device_count
    save(allgather=gathering.measure(Accelerator(type=arguments.accelerator), ranks, shapes[0], 2 * rounds))
    print(f"AllGather: {result['allgather']}")
    for shape in shapes:  # Last, since a fault of theirs could spoil the device.
        save(**{shape.family: result[shape.family] | {"peers": time_peers(shape, platform, rounds)}})
    save(secondsABlock=peers.seconds_a_block(tiny, models.TINY, platform, 1 if rehearsing else 20))
    print(f"Wrote {arguments.output} and {trace_file}")
    rows = [result["allgather"], *(row for shape in shapes for row in result[shape.family]["rows"])]
    if not all(row["relativeError"] <= 1e-4 and not row.get("fallbacks") for row in rows):
        sys.exit("A streamed run fell back, or differs from the resident one.")
    if result["tests"] and not result["tests"]["passed"]:
        sys.exit("The tests did not pass.")


if __name__ == "__main__":
    main()
