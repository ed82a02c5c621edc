"""make bench: the benchmarks that need no GPU. `python -m benchmarks.run [NAME…]` runs some of them."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

from benchmarks.common import BIN, ROOT, Figures, timed

_NO_CLUSTER = 69


def validate() -> Iterator[Figures]:
    command = [str(BIN / "diffusionctl"), "validate", "-f", str(ROOT / "examples/demo/shapes.yaml")]
    runs = [timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(9)]
    yield {"diffusionctl validate, s": statistics.median(runs)}


def emulated_streaming() -> Iterator[Figures]:
    """On one core for compute, leaving one for the copy thread."""
    import torch

    from benchmarks import streaming
    from diffusion_worker.platforms.emulated import Emulated

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model = streaming.build(streaming.CPU)
    first = streaming.compare(model, streaming.CPU, Emulated())["rows"][0]
    for ratio in (0.5, 1, 2):
        rate = first["streamedBytes"] / (ratio * first["residentSeconds"])
        for row in streaming.compare(model, streaming.CPU, Emulated(link_rate=rate))["rows"]:
            setting = f"{row['residentBlocks']} resident, {'pinned' if row['pinned'] else 'staged'}"
            yield {f"step / bound, transfer {ratio} x compute, {setting}": row["stepOverBound"]}
    torch.set_num_threads(threads)


def serving() -> Iterator[Figures]:
    from benchmarks.serving import measure

    yield measure()


def control_plane() -> Iterator[Figures]:
    cluster, env = (
        str(ROOT / "dev/cluster"),
        os.environ | {"DIFFUSION_CLUSTER_DIR": str(ROOT / ".local/bench-cluster")},
    )
    try:
        if (started := subprocess.run([cluster, "up"], env=env)).returncode == _NO_CLUSTER:
            return
        started.check_returncode()
        command = [cluster, "exec", sys.executable, "-m", "benchmarks.control_plane"]
        yield from map(json.loads, subprocess.check_output(command, env=env, cwd=ROOT).splitlines())
    finally:
        subprocess.run([cluster, "down"], env=env, check=True)


BENCHMARKS: dict[str, Callable[[], Iterator[Figures]]] = {
    benchmark.__name__: benchmark for benchmark in (validate, emulated_streaming, serving, control_plane)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n{name}", flush=True)
        for figures in BENCHMARKS[name]():
            print("\n".join(f"  {label:62} {value:9.3f}" for label, value in figures.items()), flush=True)
