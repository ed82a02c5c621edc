"""make bench: the benchmarks that need no GPU. `python -m benchmarks.run [NAME…]` runs some of them."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    block_costs,
    chart,
    compilation,
    compression,
    concurrency,
    disk_tier,
    eviction,
    gathering,
    guidance,
    host,
    models,
    peers,
    pipelines,
    planning,
    pool_traffic,
    schedules,
    single_file,
    small_gpu,
    split_video,
    staging,
    start_up,
    streaming,
    switching,
)
from benchmarks.common import BIN, ROOT, Figures, timed
from diffusion_api.spec import Accelerator
from diffusion_worker.planner.simulator import BlockCost
from diffusion_worker.platforms.base import Platform, Stream
from diffusion_worker.platforms.emulated import CallerStream, Emulated

_NO_CLUSTER = 69
_ON_ONE_CORE = (
    "emulated_streaming",
    "mixed_traffic",
    "staged_blocks",
    "loading_from_disk",
    "residency",
    "shared_blocks",
    "shared_passes",
    "modular_passes",
    "compressed_blocks",
    "overhead",
    "switches",
    "many_switches",
)


def validate() -> Iterator[Figures]:
    command = [str(BIN / "diffusionctl"), "validate", "-f", str(ROOT / "examples/demo/shapes.yaml")]
    runs = [timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(9)]
    yield {"diffusionctl validate, s": statistics.median(runs)}


def _at_ratio(model: Any, ratio: float) -> Platform:
    """An emulated device on which copying all blocks takes this multiple of the compute time."""
    (row,) = streaming.compare(model, models.CPU, Emulated(), [(0, True)], rounds=2)
    return Emulated(link_rate=row["streamedBytes"] / (ratio * row["residentSeconds"]))


def emulated_streaming() -> Iterator[Figures]:
    model, settings = models.build(models.CPU), [(0, True), (4, True), (0, False)]
    for ratio in (0.5, 1, 2):
        for kept, pin in settings:
            (row,) = streaming.compare(model, models.CPU, _at_ratio(model, ratio), [(kept, pin)], rounds=15)
            setting = f"{kept} resident, {'pinned' if pin else 'staged'}"
            yield {
                f"step / bound, transfer {ratio} x compute, {setting}": row["stepOverBound"],
                "  transfer / compute, as it came out": row["transferSeconds"] / row["residentSeconds"],
            }


def staged_blocks() -> Iterator[Figures]:
    (ROOT / "out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "out") as scratch:  # /tmp may be a tmpfs.
        model = staging.save(models.CPU, Path(scratch, "small.safetensors"))
        for ratio in (0.5, 1, 2):
            yield from staging.from_page_cache(model, models.CPU, _at_ratio(model, ratio), rounds=15)
        shape = replace(models.SEVERAL_GB, blocks=9, image_tokens=(1,), text_tokens=1)
        model = staging.save(shape, path := Path(scratch, "large.safetensors"))
        yield staging.from_disk(model, path, shape, Emulated(), rounds=7)
        free = staging.from_disk(model, path, shape, staging.FreeCopies(), rounds=7)
        yield {f"{label}, if copies take no CPU": value for label, value in free.items()}


def loading_from_disk() -> Iterator[Figures]:
    (ROOT / "out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "out") as scratch:  # /tmp may be a tmpfs.
        shape = replace(models.SEVERAL_GB, heads=8, blocks=18)
        yield disk_tier.loading(Path(scratch), shape, models.CPU, Emulated(), rounds=7)
        yield disk_tier.sharing(Path(scratch), models.CPU, Emulated())


def residency() -> Iterator[Figures]:
    """Also draws out/step-time.svg, which is the chart of docs/performance.md."""
    model, settings = models.build(models.CPU), [(count, True) for count in range(9)]
    rows = list(streaming.compare(model, models.CPU, _at_ratio(model, 2), settings, rounds=5))
    (ROOT / "out").mkdir(exist_ok=True)
    (ROOT / "out/step-time.svg").write_text(chart.step_time(rows))
    yield {f"step with {row['residentBlocks']} resident, ms": 1000 * row["stepSeconds"] for row in rows}


def chosen_schedules() -> Iterator[Figures]:
    for name in block_costs.MODELS:
        yield schedules.against_the_best(name, block_costs.costs_of(name))


def simulator() -> Iterator[Figures]:
    """Each model's blocks at a thousandth of their size, with half a second of compute in a step."""
    for name in block_costs.MODELS:
        blocks = [BlockCost(size // 1000, seconds / 2) for size, seconds, _ in block_costs.costs_of(name)]
        model, size = schedules.StandIn(blocks), sum(block.size for block in blocks)
        for ratio in (0.5, 1.25, 3):
            (row,) = schedules.against_a_device(model, [{}], Emulated(link_rate=2 * size / ratio), 12)
            yield {
                f"{name} at {ratio}: even spread, measured / simulated": row["evenOverSimulated"],
                f"{name} at {ratio}: chosen, measured / simulated": row["chosenOverSimulated"],
                f"{name} at {ratio}: chosen / even spread, measured": row["chosenSeconds"]
                / row["evenSeconds"],
            }


def shared_blocks() -> Iterator[Figures]:
    requests = concurrency.unlike_requests(models.CPU)
    with tempfile.TemporaryDirectory() as scratch:
        folder = pipelines.save_flux(Path(scratch), models.CPU)
        compute = concurrency.compute_seconds(folder, Emulated(), requests)
        size = sum(file.stat().st_size for file in folder.glob("transformer/*.safetensors"))
        yield concurrency.measure(folder, Emulated(link_rate=size / (4 * compute)), requests, compute)


def shared_passes() -> Iterator[Figures]:
    yield from guidance.emulated(guidance.EMULATED)
    yield guidance.cost_to_one_pass()


def modular_passes() -> Iterator[Figures]:
    yield from guidance.emulated(guidance.MODULAR)


def compressed_blocks() -> Iterator[Figures]:
    shape = replace(models.CPU, dtype=torch.bfloat16)
    yield compression.rates(Emulated())
    model = models.build(shape)
    (row,) = streaming.compare(model, shape, Emulated(), [(0, True)], rounds=2)
    for ratio in (4, 0.5):
        platform = Emulated(link_rate=row["streamedBytes"] / (ratio * row["residentSeconds"]))
        figures = compression.steps(model, shape, platform, rounds=3)
        yield {f"transfer {ratio} x compute: {label}": value for label, value in figures.items()}
    yield from compression.trained_sizes()


def compressed_start() -> Iterator[Figures]:
    (ROOT / "out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "out") as scratch:  # /tmp may be a tmpfs.
        folder = pipelines.save_flux(
            Path(scratch), replace(models.SEVERAL_GB, blocks=6, dtype=torch.bfloat16)
        )
        yield compression.starts(folder, "emulated", rounds=2)


def flux_in_14_gib() -> Iterator[Figures]:
    yield small_gpu.measure()


def time_to_ready() -> Iterator[Figures]:
    (ROOT / "out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "out") as scratch:  # /tmp may be a tmpfs.
        folder = pipelines.save_flux(Path(scratch), models.SEVERAL_GB)
        yield from start_up.reading_rates(folder, Emulated(), rounds=3)
        yield from start_up.first_images(folder, "emulated", 2 * 2**30, rounds=3)


def kept_measurements() -> Iterator[Figures]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = pipelines.save_flux(Path(scratch), models.CPU)
        size = sum(file.stat().st_size for file in folder.glob("*/*.safetensors"))
        for label, memory in (("resident", 4 * size), ("streamed", size // 2)):
            yield start_up.ready_times(
                folder, {"type": "emulated", "deviceMemory": memory}, start_up.SMALL, label
            )


class _Threadless(Emulated):
    """An emulated device that does each copy as it is issued.

    Waking a copy thread is a cost of the emulation, and should not count against the offload backend.
    """

    def stream(self) -> Stream:
        return CallerStream()


def overhead() -> Iterator[Figures]:
    model = models.build(models.TINY)
    for label, platform in (("no copy thread", _Threadless()), ("copy thread", Emulated())):
        added = peers.seconds_a_block(model, models.TINY, platform, rounds=60)
        yield {f"added to a block by {name}, {label}, µs": 1e6 * seconds for name, seconds in added.items()}
    yield {
        f"{name} in steady steps": n
        for name, n in streaming.steady_calls(model, models.TINY, Emulated()).items()
    }


def evicting() -> Iterator[Figures]:
    for label, shape in (("57 tiny blocks", models.TINY), ("15 blocks of 2 GB in all", models.SEVERAL_GB)):
        result = eviction.measure(models.build(shape), Emulated(), rounds=5)
        yield {
            f"{label}: the loan, MB": result["loanBytes"] / 1e6,
            f"{label}: evicting, ms": 1e3 * result["evictSeconds"],
            f"{label}: returning, ms": 1e3 * result["returnSeconds"],
        }


def switches() -> Iterator[Figures]:
    shape = replace(models.CPU, image_tokens=(16,), text_tokens=8)
    with tempfile.TemporaryDirectory() as scratch:
        folders = switching.save_fine_tunes(Path(scratch), shape, 2)
        for room in (1.05, 1.5, 0.75):
            yield switching.cost(folders, shape, Emulated(link_rate=2e8), room, rounds=5)


def many_switches() -> Iterator[Figures]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = switching.save_fine_tunes(Path(scratch), switching.SMALL, 3)
        yield switching.endurance(folders, switching.SMALL, Emulated(), switches=1000)


def allgather() -> Iterator[Figures]:
    shape = replace(models.CPU, blocks=24, image_tokens=(64,))
    result = gathering.measure(
        Accelerator.model_validate({"type": "emulated", "linkRate": "200M"}), 2, shape, 6
    )
    yield {
        "rank-local step, s": result["rankLocalSeconds"],
        "AllGather step, s": result["allgatherSeconds"],
        "speed / rank-local": result["rankLocalSeconds"] / result["allgatherSeconds"],
        "bytes a rank copies / rank-local": result["bytesOverRankLocal"],
    }


def context_parallel() -> Iterator[Figures]:
    accelerator = Accelerator.model_validate({"type": "emulated", "linkRate": "200M"})
    yield split_video.measure(accelerator, split_video.LINK_BOUND, steps=6)


def host_memory() -> Iterator[Figures]:
    yield from host.measure()


def single_files() -> Iterator[Figures]:
    yield from single_file.measure()


def loras() -> Iterator[Figures]:
    from benchmarks.loras import loading, requests, starting

    yield from loading()
    yield from starting()
    yield from requests()


def compiling() -> Iterator[Figures]:
    with tempfile.TemporaryDirectory() as folder:
        yield from compilation.measure(pipelines.save_flux(Path(folder), models.REHEARSAL[0]), "emulated", 64)


def plan() -> Iterator[Figures]:
    yield from planning.many_tensors()
    yield from planning.large_checkpoint()


def serving() -> Iterator[Figures]:
    from benchmarks.serving import measure

    yield measure()


def mixed_traffic() -> Iterator[Figures]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = switching.save_fine_tunes(Path(scratch), pool_traffic.EMULATED, pool_traffic.MEMBERS)
        yield pool_traffic.over_http(folders, pool_traffic.EMULATED, Emulated(), requests=96, rounds=3)


def every_feature() -> Iterator[Figures]:
    from benchmarks import feature_models, features, pixel_path

    with tempfile.TemporaryDirectory() as scratch:
        print(features.HEADER)
        run = features.Features(Path(scratch), feature_models.CPU, "emulated", torch.device("cpu"))
        for row in run.everything():
            print(features.line(row), flush=True)
    yield from pixel_path.measure()


def lora_traffic() -> Iterator[Figures]:
    from benchmarks.lora_traffic import measure

    yield from measure()


def uploads() -> Iterator[Figures]:
    from benchmarks.uploads import measure

    yield from measure()


def control_plane() -> Iterator[Figures]:
    yield from _in_a_cluster("benchmarks.control_plane")


def gateway() -> Iterator[Figures]:
    yield from _in_a_cluster("benchmarks.gateway")


def live_changes() -> Iterator[Figures]:
    yield from _in_a_cluster("benchmarks.live_changes", with_images=True)


def _in_a_cluster(module: str, with_images: bool = False) -> Iterator[Figures]:
    cluster, env = (
        str(ROOT / "dev/cluster"),
        os.environ | {"DIFFUSION_CLUSTER_DIR": str(ROOT / ".local/bench-cluster")},
    )
    try:
        images = [[str(ROOT / "dev/images"), "unpack"]] if with_images else []
        for step in ([cluster, "install"], *images, [cluster, "up"]):
            if (done := subprocess.run(step, env=env)).returncode == _NO_CLUSTER:
                return
            done.check_returncode()
        command = [cluster, "exec", sys.executable, "-m", module]
        yield from map(json.loads, subprocess.check_output(command, env=env, cwd=ROOT).splitlines())
    finally:
        subprocess.run([cluster, "down"], env=env, check=True)


BENCHMARKS: dict[str, Callable[[], Iterator[Figures]]] = {
    benchmark.__name__: benchmark
    for benchmark in (
        emulated_streaming,
        staged_blocks,
        loading_from_disk,
        residency,
        chosen_schedules,
        simulator,
        shared_blocks,
        shared_passes,
        modular_passes,
        compressed_blocks,
        compressed_start,
        compiling,
        flux_in_14_gib,
        time_to_ready,
        kept_measurements,
        overhead,
        evicting,
        switches,
        many_switches,
        allgather,
        context_parallel,
        host_memory,
        single_files,
        loras,
        lora_traffic,
        plan,
        validate,
        serving,
        mixed_traffic,
        every_feature,
        uploads,
        control_plane,
        gateway,
        live_changes,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
    threads = torch.get_num_threads()
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n{name}", flush=True)
        # One core computes, and the other does the emulated device's copies.
        torch.set_num_threads(1 if name in _ON_ONE_CORE else threads)
        for figures in BENCHMARKS[name]():
            print("\n".join(f"  {label:70} {value:9.3f}" for label, value in figures.items()), flush=True)
