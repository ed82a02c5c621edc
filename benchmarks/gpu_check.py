"""make gpu-check: all that needs a GPU, in one run that downloads nothing.

It runs the tests on the device, times Flux- and Wan-shaped models beside other offloaders, and runs AllGather
on every device. The most informative checks come first, and each result is printed and saved at once, so a
run that is cut short still tells much. With `--accelerator emulated` it runs on the CPU with small models.
"""

import argparse
import asyncio
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    compilation,
    compression,
    concurrency,
    device_tests,
    disk_tier,
    eviction,
    feature_models,
    features,
    full_size,
    gathering,
    guidance,
    models,
    peers,
    pipelines,
    pool_traffic,
    quantization,
    schedules,
    sparse,
    split_video,
    staging,
    start_up,
    streaming,
    switching,
)
from benchmarks.common import CheckFailed, Figures
from diffusion_api.reasons import Failure, describe
from diffusion_api.spec import Accelerator
from diffusion_worker.platforms.registry import open_platform

_ROW = (
    "{imageTokens:6} tokens, {residentBlocks} resident, pinned {pinned!s:5}: "
    "compute {residentSeconds:.3f} s, transfer {transferSeconds:.3f} s, "
    "step {stepSeconds:.3f} s = {stepOverBound:.3f} of the bound, copying at {copyingBytesPerSecond:.3g} B/s"
)
_PEER = (
    "{imageTokens:6} tokens, {residentBlocks} resident, {offloader}: {stepSeconds:.3f} s in {peakBytes} bytes"
)
_SCHEDULE = (
    "transfer / compute {transferOverCompute:.2f}: even spread {evenSeconds:.3f} s "
    "({evenOverSimulated:.3f} of the simulation), {residentBlocks} chosen blocks and {slots} slots "
    "{chosenSeconds:.3f} s ({chosenOverSimulated:.3f})"
)
_FULL_SIZE = (
    "budget {budget}, {lanes} at a time: ready in {readySeconds:.1f} s, seconds an image by its side: "
    "{secondsAnImage}\n{report}"
)
_GUIDED = "{offloader}: {stepSeconds:.3f} s a step, {laterStepSeconds:.3f} s later, the same bits: {sameBits}"
_PEER_FAILED = "{offloader} failed: {error}"


class CheckSkipped(Exception):
    """A check cannot run on this machine."""


class Run:
    """One run on one device. Its methods are the checks, which put their figures into `result`."""

    def __init__(self, accelerator: Accelerator, output: Path) -> None:
        self._accelerator, self._output = accelerator, output
        self._platform = platform = open_platform(accelerator)
        self._on_cpu = platform.device.type == "cpu"
        self._shapes = {shape.family: shape for shape in (models.REHEARSAL if self._on_cpu else models.GPU)}
        self._rounds = 1 if self._on_cpu else 2
        self._tests_file = output.with_suffix(".tests.jsonl")
        self.result: dict[str, Any] = {
            "platform": platform.name,
            "device": platform.device_name,
            "torch": torch.__version__,
        }

    def perform(self, names: Sequence[str]) -> list[str]:
        """Run these checks, and return those that failed. One failure does not stop the others."""
        started, checks = time.monotonic(), {name: {"outcome": "not run"} for name in names}
        self.result["checks"] = checks
        self._output.parent.mkdir(parents=True, exist_ok=True)
        self._tests_file.unlink(missing_ok=True)
        print(f"{self._platform.device_name} ({self._platform.name}). The results go to {self._output}.")
        for name in names:
            print(f"\n== [{time.monotonic() - started:.0f} s] {name}", flush=True)
            checks[name] = {"outcome": "unfinished"}
            self._save()
            checks[name] = self._outcome_of(CHECKS[name])
            self._save()
            print(f"{name}: {checks[name]['outcome']}", flush=True)
        return [name for name in names if checks[name]["outcome"] not in ("passed", "skipped")]

    def tests(self, modules: Iterable[str]) -> None:
        device_tests.run(modules, self._accelerator.type, self._tests_file)

    def steady_calls(self) -> None:
        calls = streaming.steady_calls(models.build(models.TINY), models.TINY, self._platform)
        print(f"Calls in three steady steps: {calls}")
        self.result["steadyCalls"] = calls
        if any(calls.values()):
            raise CheckFailed("A steady step allocates weights, makes an event or synchronises.")

    def time_model(self, family: Any) -> None:
        shape = self._shapes[family]
        model, settings = models.build(shape), [(0, True), (shape.blocks // 3, True), (0, False)]
        rows: list[dict[str, Any]] = []
        weights = sum(weight.nbytes for weight in model.parameters())
        self.result[family] = {"weightBytes": weights, "rows": rows}
        for row in streaming.compare(model, shape, self._platform, settings, self._rounds):
            self._add(rows, row, _ROW)
        print(f"The link moves {rows[0]['linkBytesPerSecond'] / 1e9:.1f} GB/s.")
        _require_same_output(rows)

    def time_compression(self) -> None:
        shape, platform = replace(self._shapes["flux"], dtype=torch.bfloat16), self._platform
        if not platform.can_compress:
            print("The platform has no codec.")
            return
        self._keep(
            "compression",
            [compression.rates(platform, 2**20) if self._on_cpu else compression.rates(platform)],
        )
        self._keep("compression", [compression.steps(models.build(shape), shape, platform, self._rounds)])
        if not all(
            self.result["compression"][label] for label in (compression.AGREES, compression.SAME_BITS)
        ):
            raise CheckFailed("The codec gives wrong bytes.")

    def time_quantization(self) -> None:
        shape = replace(self._shapes["flux"], blocks=3) if self._on_cpu else self._shapes["flux"]
        self._keep("quantization", [quantization.kernels(self._platform)])
        methods = ["fp8", "Q4_0", "int8", "fp8-dynamic"]
        self._keep("quantization", quantization.steps(shape, self._platform, self._rounds, methods))
        if self.result["quantization"][quantization.FAILED_PROOFS]:
            raise CheckFailed("A kernel dequantises to other bits than torch does.")

    def time_staging(self) -> None:
        shape, platform = self._shapes["flux"], self._platform
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            model = staging.save(shape, path := Path(scratch, "dit.safetensors"))
            self._keep("staging", [staging.from_disk(model, path, shape, platform, self._rounds)])
            self._keep("staging", staging.from_page_cache(model, shape, platform, self._rounds))

    def time_disk_tier(self) -> None:
        shape, platform = self._shapes["flux"], self._platform
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            self._keep("diskTier", [disk_tier.loading(Path(scratch), shape, shape, platform, self._rounds)])
            small = models.TINY if self._on_cpu else models.CPU
            self._keep("diskTier", [disk_tier.sharing(Path(scratch), replace(small, blocks=3), platform)])

    def time_schedules(self) -> None:
        shape, platform = self._shapes["flux"] if self._on_cpu else models.FLUX_PROPORTIONS, self._platform
        inputs = [models.inputs(shape, tokens, platform.device) for tokens in shape.image_tokens]
        rows = self.result["schedules"] = []
        for row in schedules.against_a_device(models.build(shape), inputs, platform, shape.blocks * 12 // 57):
            self._add(rows, row, _SCHEDULE)

    def time_eviction(self) -> None:
        shape = self._shapes["flux"] if self._on_cpu else models.FLUX_PROPORTIONS
        self._keep("eviction", [eviction.measure(models.build(shape), self._platform, rounds=5)])

    def time_switches(self) -> None:
        small, platform = switching.SMALL, self._platform
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            timed = folders = switching.save_fine_tunes(
                Path(scratch, "small"), small, 2 if self._on_cpu else 3
            )
            if (shape := small if self._on_cpu else self._shapes["flux"]) is not small:
                timed = switching.save_fine_tunes(Path(scratch, "large"), shape, 2)
            self._keep("switches", [switching.cost(timed, shape, platform, 1.05, self._rounds)])
            figures = switching.endurance(folders, small, platform, 2 if self._on_cpu else 1000)
        self._keep("switches", [figures])
        rounding = (
            platform.memory().slack // 16
        )  # An allocator may hand out a larger piece than was asked for.
        if figures[switching.WRONG_IMAGES] or figures[switching.DEVICE_GROWTH] > rounding:
            raise CheckFailed("Switching between models changed an image, or took more and more memory.")

    def time_shared_blocks(self) -> None:
        requests = concurrency.unlike_requests(self._shapes["flux"])
        compute = concurrency.compute_seconds(self._pipeline, self._platform, requests)
        figures = concurrency.measure(self._pipeline, self._platform, requests, compute)
        self._keep("sharedBlocks", [figures])
        if figures["largest difference from the image made alone"] > 1 / 255:
            raise CheckFailed("An image that was made beside others differs from the one made alone.")

    def serve_full_size(self) -> None:
        rows = self.result["fullSize"] = []
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            for row in full_size.measure(Path(scratch, "flux"), self._accelerator.type, self._on_cpu):
                self._add(rows, row, _FULL_SIZE)
                if (budget := row["report"]["budget"])["peakBytes"] > budget["budgetBytes"]:
                    raise CheckFailed("The worker took more device memory than its budget.")
        if ratio := full_size.over_resident(rows):
            self._keep("headline", [{"FLUX.1-schnell in 14 GiB / resident (target: at most 1.3)": ratio}])

    def serve_a_pool(self) -> None:
        shape, members, requests = pool_traffic.GPU, pool_traffic.MEMBERS, 96
        if self._on_cpu:
            shape, members, requests = switching.SMALL, 2, 4
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            folders = switching.save_fine_tunes(Path(scratch), shape, members)
            figures = asyncio.run(
                pool_traffic.without_http(folders, shape, self._platform, requests, self._rounds)
            )
        self._keep("poolTraffic", [figures])

    def time_features(self) -> None:
        workload = feature_models.REHEARSAL if self._on_cpu else feature_models.GPU
        rows = self.result["features"] = []
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            run = features.Features(Path(scratch), workload, self._accelerator.type, self._platform.device)
            print(features.HEADER)
            for row in run.one_model() if self._on_cpu else run.everything():  # Each part starts a worker.
                rows.append(row)
                self._save()
                print(features.line(row), flush=True)
        self._keep("headline", [features.headline(rows, workload)])

    def time_until_ready(self) -> None:
        serving = start_up.SMALL if self._on_cpu else {"defaults": {"size": "1024x1024"}}
        with tempfile.TemporaryDirectory(dir=self._output.parent.resolve()) as scratch:
            sparse.write_flux(folder := Path(scratch, "flux"), self._on_cpu)
            for budget in ("14Gi",) if self._on_cpu else ("14Gi", None):
                accelerator = {"type": self._accelerator.type, "memoryBudget": budget}
                figures = start_up.ready_times(folder, accelerator, serving, budget or "the whole device")
                self._keep("ready", [figures])
                totals = {name: s for name, s in figures.items() if name.startswith("ready")}
                self._keep(
                    "headline", [{f"FLUX.1 {name} (target: at most 18)": s for name, s in totals.items()}]
                )

    def time_guidance(self) -> None:
        workload = guidance.REHEARSAL if self._on_cpu else guidance.FULL_SIZE
        rows = self.result["guidance"] = []
        for row in guidance.measure(guidance.build(workload), workload, self._platform, rounds=1):
            self._add(rows, row, _PEER_FAILED if "error" in row else _GUIDED)
        for key, steps in (("stepSeconds", "all steps"), ("laterStepSeconds", "later steps")):
            ratios = guidance.speedups(rows, key).items()
            self._keep("headline", [{f"Qwen-Image, {steps}: our speed / {name}": n for name, n in ratios}])
        if not all(row["sameBits"] for row in rows if row["offloader"] not in guidance.PEERS):
            raise CheckFailed("A streamed request's output differs from the resident one's.")

    def time_compilation(self) -> None:
        if self._on_cpu:  # Inductor takes minutes there, so that is left to `make bench`.
            self._keep("compilation", [compilation.uncompiled(self._pipeline, self._platform, side=32)])
        else:  # This side has the 4,096 tokens of FLUX.1 at 1024x1024.
            side = 64 * pipelines.PIXELS_A_TOKEN
            self._keep("compilation", compilation.measure(self._pipeline, self._accelerator.type, side))

    def time_start_up(self) -> None:
        self._keep("reading", start_up.reading_rates(self._pipeline, self._platform, rounds=1))
        self._keep("firstImage", start_up.first_images(self._pipeline, self._accelerator.type, 6 * 2**30, 1))
        self._keep("compression", [compression.starts(self._pipeline, self._accelerator.type, rounds=1)])

    @cached_property
    def _pipeline(self) -> Path:
        """A saved pipeline with the Flux-shaped model."""
        self._scratch = tempfile.TemporaryDirectory(dir=self._output.parent.resolve())
        return pipelines.save_flux(Path(self._scratch.name), self._shapes["flux"])

    def _keep(self, name: str, measurements: Iterable[Figures]) -> None:
        for figures in measurements:
            self.result.setdefault(name, {}).update(figures)
            self._save()
            print(
                "".join(f"{label:60} {value:9.3f}\n" for label, value in figures.items()), end="", flush=True
            )

    def trace(self) -> None:
        """Two streamed steps, for Perfetto or chrome://tracing."""
        shape, platform = self._shapes["flux"], self._platform
        dit, manager = models.offloaded(models.build(shape), platform, "streamed")
        given = models.inputs(shape, shape.image_tokens[-1], platform.device)
        with closing(manager), torch.no_grad():
            dit(**given)
            with torch.profiler.profile() as profiler:
                streaming.in_turns([lambda: dit(**given)], platform, 1, 2)
        profiler.export_chrome_trace(str(file := self._output.with_suffix(".trace.json")))
        print(f"Wrote {file}")

    def allgather(self) -> None:
        ranks = 1 if self._on_cpu else self._platform.device_count
        row = gathering.measure(self._accelerator, ranks, self._shapes["flux"], 2 * self._rounds)
        print(row)
        self.result["allgather"] = row
        _require_same_output([row])

    def time_split_video(self) -> None:
        if self._platform.device_count < split_video.RANKS:
            raise CheckSkipped("A Wan 14B step on two GPUs needs two, and this machine has one.")
        video = split_video.REHEARSAL if self._on_cpu else split_video.WAN_14B_720P
        figures = split_video.measure(self._accelerator, video, self._rounds)
        self._keep("contextParallel", [figures])
        self._keep("headline", [{f"Wan 14B at 720p: {split_video.SPEED}": figures[split_video.SPEED]}])
        if not figures[split_video.ERROR] <= video.rounding:
            raise CheckFailed("A step on two ranks differs from the step on one.")

    def time_peers(self) -> None:
        for family, shape in self._shapes.items():
            print(f"{family}:")
            rows = self.result.setdefault(family, {}).setdefault("peers", [])
            for row in peers.beside(models.build(shape), shape, self._platform, self._rounds):
                self._add(rows, row, _PEER_FAILED if "error" in row else _PEER)
        rounds = 1 if self._on_cpu else 20
        added = peers.seconds_a_block(models.build(models.TINY), models.TINY, self._platform, rounds)
        print(f"Seconds added to a block: {added}")
        self.result["secondsABlock"] = added

    def _outcome_of(self, check: Callable[["Run"], None]) -> dict[str, Any]:
        started, outcome = time.monotonic(), {"outcome": "passed"}
        try:
            gc.collect()
            self._platform.release_cached()  # The tests and AllGather need the device in other processes.
            check(self)
        except CheckSkipped as why:
            print(f"NOT RUN: {why}")
            outcome = {"outcome": "skipped", "why": str(why)}
        except Exception as error:
            print(error if isinstance(error, CheckFailed) else traceback.format_exc())
            outcome = {"outcome": "failed", "error": describe(error)}
        return outcome | {"seconds": time.monotonic() - started}

    def _add(self, rows: list[dict[str, Any]], row: dict[str, Any], layout: str) -> None:
        rows.append(row)
        self._save()
        print(layout.format(**row), flush=True)

    def _save(self) -> None:
        draft = self._output.with_suffix(".part")  # A kill must not leave half a file.
        draft.write_text(json.dumps(self.result, indent=2) + "\n")
        draft.replace(self._output)


def _require_same_output(rows: Iterable[dict[str, Any]]) -> None:
    if not all(row["relativeError"] <= 1e-4 and not row.get("fallbacks") for row in rows):
        raise CheckFailed("A streamed run fell back, or its output differs from the reference run's.")


# In order: is streaming right, is it fast, do the features work, and how do other offloaders compare?
CHECKS: dict[str, Callable[[Run], None]] = {
    "engine-tests": partial(Run.tests, modules=device_tests.ENGINE),
    "steady-calls": Run.steady_calls,
    "flux": partial(Run.time_model, family="flux"),
    "compression": Run.time_compression,
    "quantization": Run.time_quantization,
    "trace": Run.trace,
    "memory-tests": partial(Run.tests, modules=device_tests.MEMORY),
    "model-tests": partial(Run.tests, modules=device_tests.MODEL),
    "full-size": Run.serve_full_size,
    "features": Run.time_features,
    "ready": Run.time_until_ready,
    "wan": partial(Run.time_model, family="wan"),
    "staging": Run.time_staging,
    "disk-tier": Run.time_disk_tier,
    "shared-blocks": Run.time_shared_blocks,
    "schedules": Run.time_schedules,
    "eviction": Run.time_eviction,
    "switches": Run.time_switches,
    "compilation": Run.time_compilation,
    "start-up": Run.time_start_up,
    "pool-traffic": Run.serve_a_pool,
    "allgather": Run.allgather,
    "context-parallel": Run.time_split_video,
    "feature-tests": lambda run: run.tests(device_tests.feature_modules()),
    # These two come last, since a fault in a peer could leave the device unusable.
    "guidance": Run.time_guidance,
    "peers": Run.time_peers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check.json"))
    parser.add_argument("--skip-tests", action="store_true", help="Only time the models.")
    parser.add_argument(
        "--only", nargs="+", choices=CHECKS, default=CHECKS, metavar="CHECK", help=f"Of: {', '.join(CHECKS)}."
    )
    arguments = parser.parse_args()
    try:
        run = Run(Accelerator(type=arguments.accelerator), arguments.output)
    except Failure as failure:
        advice = "Set PYTHON to one with a GPU build of torch, or use the CPU: ARGS='--accelerator emulated'"
        sys.exit(f"{failure} {advice}")
    names = [name for name in arguments.only if not (arguments.skip_tests and name.endswith("-tests"))]
    if failed := run.perform(names):
        sys.exit(f"These checks failed: {', '.join(failed)}. See {arguments.output}.")
    skipped = [name for name, check in run.result["checks"].items() if check["outcome"] == "skipped"]
    except_for = f", except for these, which were skipped: {', '.join(skipped)}" if skipped else ""
    print(f"\nEvery check passed{except_for}. See {arguments.output}.")


if __name__ == "__main__":
    main()
