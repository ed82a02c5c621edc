"""Several real rank processes give what one process gives, whatever each of them is asked."""

import asyncio
import os
import socket
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig
from safetensors.torch import load_file

from diffusion_api.spec import Accelerator
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.request_error import RequestError
from tests.single_files import save_gguf
from tests.worker.harness import BOTH, arguments_of, difference, generate, load_plain, plain, started
from tests.worker.pod import pod
from tests.zoo import PICTURE, VIDEO

pytestmark = pytest.mark.slow
ALL = {"weightTransfer": "allgather"}
GATHER_DIT = BOTH | {"layerOptions": {"dit": ALL}}
GATHER_BOTH = BOTH | {"layerOptions": {"dit": ALL, "text_encoder": ALL}}
TWO, THREE, SPLIT = {"dataParallelSize": 2}, {"dataParallelSize": 3}, {"tensorParallelSize": 2}
HSDP = {"useHsdp": True}
UNLIKE = [
    PICTURE,
    PICTURE | {"num_inference_steps": 5, "width": 16},
    PICTURE | {"num_inference_steps": 1, "height": 48, "prompt": "a fox"},
    PICTURE | {"num_inference_steps": 2, "true_cfg_scale": 2.0, "negative_prompt": "rain"},
]
LONG = PICTURE | {"num_inference_steps": 150}


@pytest.fixture
def device(accelerator):
    """The device to compare on, once it is known that there are enough of them."""

    def having(parallel):
        platform = open_platform(Accelerator(type=accelerator))
        ranks = parallel.get("dataParallelSize", 1) * parallel.get("tensorParallelSize", 1)
        if ranks > platform.device_count:
            pytest.skip(f"NOT RUN: it needs {ranks} devices.")
        return platform.device

    return having


async def check_requests(running, reference, requests):
    """All at once, and then one alone."""
    drawn = await asyncio.gather(*(running.draw(arguments, seed) for seed, arguments in enumerate(requests)))
    drawn.append(await running.draw(requests[0], len(requests)))
    for seed, (pixels, arguments) in enumerate(zip(drawn, [*requests, requests[0]], strict=True)):
        assert difference(getattr(pixels, "frames", pixels), plain(reference, arguments, seed)) <= 1e-4, seed


LAYOUTS = {
    "data parallel": (TWO, BOTH, []),
    "data parallel in module mode": (TWO, BOTH | {"mode": "module"}, []),
    "allgather": (TWO, GATHER_DIT, []),
    "allgather of both on three, unpinned": (THREE, GATHER_BOTH | {"pinMemory": False}, []),
    "allgather of the encoders": (TWO, BOTH | {"layerOptions": {"text_encoder": ALL}}, []),
    "tensor parallel": (SPLIT, None, []),
    "tensor parallel with offload": (SPLIT, BOTH, ["TensorParallel"]),
    "hsdp": (HSDP | TWO, None, []),
    "hsdp with offload on three": (
        HSDP | THREE,
        BOTH | {"layerOptions": {"dit": {"residentLayers": 2}}},
        ["Hsdp"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sample("data parallel", "allgather", "tensor parallel", "hsdp")
async def test_unlike_requests_match_one_process(layout, saved, accelerator, device):
    parallel, offload, reasons = LAYOUTS[layout]
    reference = load_plain(saved("flux"), device(parallel))
    async with pod(saved("flux"), accelerator, parallel=parallel, offload=offload) as running:
        await check_requests(running, reference, UNLIKE)
        assert running.reasons == [(reason, "transformer") for reason in reasons]
        whole = sum(weight.nbytes for weight in reference.transformer.state_dict().values())
        assert (running.part().weight_bytes < whole) == ("tensorParallelSize" in parallel)
        assert running.part().backing == ("checkpoint_mmap" if offload and not reasons else "ordinary_loader")
        gathers = "useHsdp" in parallel or offload in (GATHER_DIT, GATHER_BOTH) or "both" in layout
        assert (running.part().gathered_bytes > 0) == gathers


async def test_allgather_runs_on_every_device_that_there_is(saved, accelerator):
    platform = open_platform(Accelerator(type=accelerator))
    if platform.device.type == "cpu" or platform.device_count == 1:
        pytest.skip("NOT RUN: it needs several GPUs. `make gpu-check` runs it.")
    parallel = {"dataParallelSize": platform.device_count}
    async with pod(saved("flux"), accelerator, parallel=parallel, offload=GATHER_BOTH) as running:
        await check_requests(running, load_plain(saved("flux"), platform.device), UNLIKE * 2)


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("wan22", TWO),
        ("wan22", HSDP | TWO),
        ("latte", TWO),
        ("dit", TWO),
        ("sdxl", TWO),
        ("flux2", SPLIT),
        ("qwen-image", SPLIT),
        ("modular-anima", HSDP | TWO),
        ("modular-qwen-image", TWO),
        ("modular-minimax-h3", TWO),
        ("modular-minimax-h3", HSDP | TWO),
        ("modular-minimax-h3", SPLIT),
    ],
    ids=str,
)
@pytest.mark.sample(every=3)
async def test_other_families(family, parallel, saved, accelerator, device):
    """Two DiTs, interleaved stacks, a reach into a block, a UNet, and the other tensor-parallel plans."""
    arguments, reference = arguments_of(family), load_plain(saved(family), device(parallel))
    offload = BOTH if "useHsdp" in parallel else GATHER_DIT
    async with pod(saved(family), accelerator, parallel=parallel, offload=offload) as running:
        await check_requests(running, reference, [arguments, arguments | {"num_inference_steps": 5}])
        assert parallel is SPLIT or any(part.gathered_bytes for part in running.report.components)


async def test_ranks_share_the_host_copy_and_each_copies_half(saved):
    def shared_mappings(process):
        with open(f"/proc/{process.pid}/maps") as maps:  # noqa: PTH123
            return {line.split()[4] for line in maps if "memfd:weights" in line}

    async with pod(saved("flux"), parallel=TWO, offload=GATHER_DIT, model={"dtype": "bfloat16"}) as running:
        first, second = map(shared_mappings, running.processes)
        assert len(first) == 1
        assert first == second
        await asyncio.gather(running.draw(), running.draw())
        for rank in (0, 1):
            part = running.part(rank=rank)
            assert 0.45 < part.streamed_bytes / (part.streamed_bytes + part.gathered_bytes) < 0.55
        listeners = [c.laddr.ip for p in running.processes for c in psutil.Process(p.pid).net_connections()]
        assert listeners
        assert set(listeners) <= {"127.0.0.1", "::1"}


def log_blocks(folder, index):
    """Each computed Flux or Wan block leaves a line with its time."""
    from diffusers.models.transformers import transformer_flux, transformer_wan

    for kind in (transformer_flux.FluxSingleTransformerBlock, transformer_wan.WanTransformerBlock):

        def forward(self, hidden_states, encoder_hidden_states, *args, _plain=kind.forward, **kwargs):
            with (folder / str(index)).open("a") as log:
                print(time.monotonic(), file=log)
            return _plain(self, hidden_states, encoder_hidden_states, *args, **kwargs)

        kind.forward = forward


def logged(folder, index):
    """The times since the last call."""
    times = [float(line) for line in (folder / str(index)).read_text().split()]
    (folder / str(index)).write_text("")
    return times


async def test_an_idle_rank_computes_nothing_and_a_short_request_does_not_wait_for_a_long_one(
    saved, tmp_path
):
    async with pod(
        saved("flux"), prepare=partial(log_blocks, tmp_path), parallel=TWO, offload=GATHER_BOTH
    ) as running:
        logged(tmp_path, 0), logged(tmp_path, 1)
        await running.draw()
        assert [len(logged(tmp_path, rank)) for rank in (0, 1)] == [3 * 4, 0]
        long, before = running.draw(LONG), running.steps()
        await running.until(lambda: running.steps() > before)
        await running.draw()
        assert not long.done()
        assert len(logged(tmp_path, 1)) == 3 * 4


async def test_ranks_that_run_the_same_model_share_its_gathers(saved):
    async with pod(saved("flux"), parallel=TWO, offload=GATHER_DIT) as running:
        arguments, moved = PICTURE | {"num_inference_steps": 40}, []
        for count in (1, 1, 2):
            await asyncio.gather(*(running.draw(arguments) for _ in range(count)))
            moved.append(running.part(rank=0).gathered_bytes)
        assert moved[2] - moved[1] < 1.5 * (moved[1] - moved[0])


async def test_ranks_on_different_transformers_compute_side_by_side(saved, tmp_path):
    async with pod(
        saved("wan22"), prepare=partial(log_blocks, tmp_path), parallel=TWO, offload=GATHER_DIT
    ) as running:
        late = running.draw(VIDEO | {"num_inference_steps": 150})
        before = running.steps()
        await running.until(lambda: running.steps() > before + 2 * 50)  # It is on its second transformer.
        logged(tmp_path, 1)
        await running.draw(VIDEO | {"num_inference_steps": 8})
        assert not late.done()
        ours, theirs = logged(tmp_path, 1), logged(tmp_path, 0)
        passes = [ours[first : first + 4] for first in range(0, 6 * 4, 4)]  # Those of its first transformer.
        assert any(times[0] < other < times[-1] for times in passes for other in theirs)


def fail_at_width_24(index):
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock as Block

    def forward(self, hidden_states, *args, _plain=Block.forward, **kwargs):
        if hidden_states.shape[1] == 6 * 8:
            raise torch.OutOfMemoryError("injected")
        return _plain(self, hidden_states, *args, **kwargs)

    Block.forward = forward


@pytest.mark.parametrize(
    ("parallel", "offload"),
    [(TWO, GATHER_BOTH), (HSDP | TWO, BOTH), (SPLIT | TWO, BOTH)],
    ids=["allgather", "hsdp", "split"],
)
@pytest.mark.sample("allgather")
async def test_a_bad_a_failed_and_a_cancelled_request_leave_the_others_right(parallel, offload, saved):
    reference, good = load_plain(saved("flux")), PICTURE | {"num_inference_steps": 12}
    async with pod(saved("flux"), prepare=fail_at_width_24, parallel=parallel, offload=offload) as running:
        bystander = running.draw(good)
        for changes, status in (({"max_sequence_length": 513}, 400), ({"width": 24}, 500)):
            with pytest.raises(RequestError) as raised:
                await running.draw(PICTURE | changes)
            assert raised.value.status == status
        assert difference(await bystander, plain(reference, good)) <= 1e-4
        before = running.steps()
        cancelled, bystander = running.draw(LONG), running.draw(good)
        await running.until(lambda: running.steps() > before + 2)
        cancelled.cancel()
        assert difference(await bystander, plain(reference, good)) <= 1e-4
        await check_requests(running, reference, [PICTURE] * 2)
        assert running.steps() < before + 100


@pytest.mark.parametrize(
    ("parallel", "offload"),
    [
        (TWO, GATHER_DIT),
        (SPLIT, None),
        pytest.param({"contextParallelSize": 2}, GATHER_DIT, marks=pytest.mark.exhaustive),
    ],
    ids=["allgather", "split", "tokens"],
)
async def test_a_dead_rank_is_named_and_not_the_one_that_missed_it(parallel, offload, saved):
    async with pod(saved("flux"), parallel=parallel, offload=offload) as running:
        request, before = running.draw(LONG), running.steps()
        await running.until(lambda: running.steps() > before)
        running.processes[1].kill()
        with pytest.raises(RequestError) as raised:
            await request
        assert (raised.value.code, running.report.error.message) == (
            "RankDied",
            "Rank 1 was killed by SIGKILL.",
        )


def die_slowly_within_a_gather(flag, index):
    """The kernel closes a killed process's sockets before its parent learns that it has ended."""
    from diffusion_worker.distributed.parallel_state import ParallelState

    def all_gather_shards(self, whole, _plain=ParallelState.all_gather_shards):
        if index == 1 and flag.exists():
            for each in psutil.Process().net_connections("tcp"):
                if each.status == psutil.CONN_ESTABLISHED:
                    socket.socket(fileno=os.dup(each.fd)).shutdown(socket.SHUT_RDWR)
            time.sleep(0.3)
            psutil.Process().kill()
        _plain(self, whole)

    ParallelState.all_gather_shards = all_gather_shards


async def test_a_request_that_misses_a_dead_rank_before_the_supervisor_does_names_it(saved, tmp_path):
    prepare = partial(die_slowly_within_a_gather, tmp_path / "now")
    async with pod(saved("flux"), prepare=prepare, parallel=TWO, offload=GATHER_DIT) as running:
        (tmp_path / "now").touch()
        with pytest.raises(RequestError) as raised:
            await running.draw()
        assert raised.value.code == "RankDied"
        assert running.report.error.message == "Rank 1 was killed by SIGKILL."


async def test_an_idle_rank_that_hangs_is_a_lack_of_progress(saved):
    async with pod(saved("flux"), parallel=TWO, offload=GATHER_DIT) as running:
        config = running.supervisor.config
        quick = config.serving.model_copy(update={"stall_timeout_seconds": 1})
        running.supervisor.config = replace(config, serving=quick)
        psutil.Process(running.processes[1].pid).suspend()
        with pytest.raises(RequestError, match="EngineStuck"):
            await running.draw()


def fail_a_gather_when_told(flag, index):
    from diffusion_worker.offload.backends.allgather import AllGatherBackend

    def fetch(self, *args, _plain=AllGatherBackend.fetch):
        if index == 1 and flag.exists():
            raise RuntimeError("injected")
        _plain(self, *args)

    AllGatherBackend.fetch = fetch


async def test_an_idle_rank_that_cannot_gather_says_so(saved, tmp_path):
    prepare = partial(fail_a_gather_when_told, tmp_path / "now")
    async with pod(saved("flux"), prepare=prepare, parallel=TWO, offload=GATHER_DIT) as running:
        (tmp_path / "now").touch()
        with pytest.raises(RequestError, match="RankDied"):
            await running.draw()
        assert "Rank 1 cannot gather: RuntimeError: injected" in running.supervisor.report.error.message


def break_the_plan(index):
    from diffusion_worker.weights import loading

    if index == 1:
        loading.from_plan = None


async def test_when_one_rank_cannot_start_from_the_plan_all_start_again(saved):
    async with pod(saved("flux"), prepare=break_the_plan, parallel=TWO, offload=GATHER_DIT) as running:
        assert (running.reasons, running.part().backing) == ([("FreshModelRetry", None)], "ordinary_loader")
        await check_requests(running, load_plain(saved("flux")), [PICTURE] * 2)


@pytest.mark.parametrize(
    ("family", "parallel", "words"),
    [
        ("wan21", SPLIT, "diffusers has no tensor-parallel plan"),
        ("flux", {"tensorParallelSize": 3}, "its 2 attention heads"),
        ("dit", HSDP | TWO, "outside its block"),
    ],
)
async def test_a_model_that_cannot_be_split_is_refused_by_name(family, parallel, words, saved):
    async with pod(saved(family), parallel=parallel, fails=True) as running:
        assert running.report.error.reason == "ParallelismUnsupported"
        assert words in running.report.error.message


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.sample("int8")
def test_quantised_blocks_stream_and_give_what_they_give_on_the_device(kind, saved, accelerator):
    with started(saved("flux"), accelerator, quantization=kind) as rank_worker:
        expected, device = generate(rank_worker), rank_worker.runner.pipeline.device
        assert rank_worker.report().fallback_reasons == []
    assert 1e-4 < difference(expected, plain(load_plain(saved("flux"), device))) < 0.3
    for offload in (BOTH, BOTH | {"mode": "module"}, BOTH | {"pinMemory": False}):
        with started(saved("flux"), accelerator, quantization=kind, offload=offload) as rank_worker:
            assert difference(generate(rank_worker), expected) <= 1e-4
            (finding,) = rank_worker.report().fallback_reasons
            assert (finding.reason, finding.component) == ("OnlineQuantization", "transformer")


@pytest.mark.exhaustive
async def test_quantised_weights_are_gathered_and_split_too(saved):
    with started(saved("flux"), quantization="int8") as rank_worker:
        expected = generate(rank_worker)
    async with pod(saved("flux"), quantization="int8", parallel=TWO, offload=GATHER_DIT) as running:
        assert difference(await running.draw(), expected) <= 1e-4
    async with pod(saved("flux"), quantization="int8", parallel=SPLIT) as running:
        expected = await running.draw()
    async with pod(saved("flux"), quantization="int8", parallel=SPLIT, offload=BOTH) as running:
        assert difference(await running.draw(), expected) <= 1e-4


def break_the_sum_over_ranks(index):
    from diffusion_worker.acceleration import tensor_parallel

    tensor_parallel.dist = SimpleNamespace(all_reduce=lambda *_, **__: 1 / 0)


async def test_a_failed_sum_over_ranks_stops_the_start_and_is_not_taken_for_a_wrong_guess(saved):
    async with pod(saved("flux"), prepare=break_the_sum_over_ranks, parallel=SPLIT, fails=True) as running:
        assert running.report.error.reason == "WarmupFailed"


@pytest.mark.parametrize("form", ["gguf with allgather", "safetensors with hsdp"])
async def test_a_single_file_is_gathered(form, saved, accelerator, device, tmp_path):
    file, options = saved("flux") / "transformer/diffusion_pytorch_model.safetensors", {}
    parallel, offload = HSDP | TWO, BOTH
    if "gguf" in form:
        file, parallel, offload = save_gguf(load_file(file), tmp_path / "flux.gguf"), TWO, GATHER_DIT
        options = {"quantization_config": GGUFQuantizationConfig(compute_dtype=torch.float32)}
    dit = FluxTransformer2DModel.from_single_file(
        str(file), config=str(saved("flux") / "transformer"), **options
    )
    reference = load_plain(saved("flux"), device(parallel), transformer=dit)
    model = {"components": {"transformer": {"uri": f"file://{file}", "dtype": "float32"}}}
    async with pod(saved("flux"), accelerator, model=model, parallel=parallel, offload=offload) as running:
        await check_requests(running, reference, UNLIKE[:2])
        assert running.part().gathered_bytes > 0
