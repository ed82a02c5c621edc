"""What real GPUs and nodes do, on fakes. This checks our side, and not the driver's."""

import os
import re
from types import SimpleNamespace

import pytest
import torch

from diffusion_api.rank_layout import RankLayout
from diffusion_api.reasons import Failure
from diffusion_api.spec import Accelerator
from diffusion_worker.distributed import parallel_state
from diffusion_worker.host import cpus, host_memory
from diffusion_worker.platforms.cuda import Cuda, Rocm
from diffusion_worker.platforms.device_meters import AllocatorMemory
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.platforms.emulated_memory import CountedMemory
from diffusion_worker.platforms.errors import is_broken_collective, is_out_of_memory
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.supervisor import rank_process
from tests.support import ROOT, TOY
from tests.worker.harness import BOTH, component, generate, reasons, spec_for, started
from tests.worker.rank.budgets import budgeted, least_for
from tests.zoo import PICTURE

pytestmark = pytest.mark.slow
MIG_ERROR = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1016'


class Card:
    """The memory functions of torch.cuda, for a card of 16,000 MiB."""

    def __init__(self, own=400, others=0):
        self.own, self.others = own, others

    def mem_get_info(self, _):
        return (16_000 - 300 - self.own - self.others) << 20, 16_000 << 20

    def memory_reserved(self, _):
        return 300 << 20


def reading(memory):
    return memory.has_neighbours(), memory.context() >> 20, memory.capacity() >> 20


def test_a_neighbour_that_comes_later_is_not_counted_as_our_context():
    memory = AllocatorMemory(card := Card(), 0)
    assert reading(memory) == (False, 400, 16_000)
    card.others = 9500
    assert reading(memory) == (True, 1280, 16_000 - 9900 + 1280)


def test_once_a_neighbour_has_left_the_context_is_measured():
    memory = AllocatorMemory(card := Card(others=9500), 0)
    card.others = 0
    assert reading(memory) == (False, 400, 16_000)


def test_our_own_collectives_and_kernels_are_no_neighbour():
    memory = AllocatorMemory(card := Card(), 0)
    with memory.connecting():
        card.own += 1500
    card.own += 1000
    assert reading(memory) == (False, 2900, 16_000)
    card.others = 9500
    assert reading(memory)[:2] == (True, 2900)


def test_a_budget_above_the_device_is_lowered_and_reported_without_stopping_the_worker(saved, monkeypatch):
    least = least_for(saved("flux"), fallbackPolicy="Fail")
    monkeypatch.setattr(CountedMemory, "capacity", lambda _: least)
    with started(saved("flux"), **budgeted("1Gi", fallbackPolicy="Fail")) as rank_worker:
        generate(rank_worker)
        assert reasons(rank_worker) == [("MemoryBudgetAboveDevice", None)]
        assert component(rank_worker, "transformer").resident_blocks == 0
        assert rank_worker.report().budget.peak_bytes <= rank_worker.report().budget.budget_bytes == least


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError(MIG_ERROR), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("The prompt was 'error: out of memory'"), False),
    ],
)
def test_out_of_memory_is_known_in_each_of_its_forms(error, expected):
    assert is_out_of_memory(error) is expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("[../third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed"), True),
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), True),
        (torch.distributed.DistBackendError("CUDA error: out of memory"), False),
        (RuntimeError("The prompt was [gloo/transport/tcp]"), False),
    ],
)
def test_a_broken_collective_is_told_from_other_errors(error, expected):
    assert is_broken_collective(error) is expected


def test_only_the_predicate_tests_for_torchs_type():
    """Any code may raise that type, or derive from it."""
    uses = re.compile(r"^(?!\s*(raise|class) ).*torch\.OutOfMemoryError", re.MULTILINE)
    users = [path.name for path in ROOT.glob("worker/**/*.py") if uses.search(path.read_text())]
    assert users == ["errors.py"]


def test_a_budget_works_where_the_allocator_fails_as_on_mig(saved, monkeypatch):
    count = CountedMemory.count

    def count_as_on_mig(memory, tensor):
        try:
            return count(memory, tensor)
        except torch.OutOfMemoryError:
            raise RuntimeError(MIG_ERROR) from None

    monkeypatch.setattr(CountedMemory, "count", count_as_on_mig)
    folder = saved("flux")
    least = least_for(folder, fallbackPolicy="Fail")
    with (
        pytest.raises(Failure, match=r"^MemoryBudgetTooSmall"),
        started(folder, **budgeted(least * 3 // 4, fallbackPolicy="Fail")),
    ):
        pass
    with started(folder, **budgeted(least)) as rank_worker, pytest.raises(RequestError) as raised:
        rank_worker.runner.run(RequestParams("generate", PICTURE | {"width": 1024, "height": 1024}, 0))
    assert raised.value.code == "DeviceOutOfMemory"


NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize(
    ("build", "capability", "error", "outcome"),
    [
        ("13.0", (7, 0), NO_KERNEL, "DeviceUnsupported: .* only for sm_80. .*7.0: .*TORCH=cu126"),
        ("12.6", (12, 0), NO_KERNEL, "DeviceUnsupported: .*12.0: .*TORCH=default"),
        ("13.0", (3, 7), NO_KERNEL, "DeviceUnsupported: .*no build"),
        ("13.0", (8, 0), "CUDA error: out of memory", "DeviceOutOfMemory: Card is full"),
        ("13.0", (8, 0), "CUDA error: device(s) is/are busy or unavailable", "AcceleratorMissing: .*busy"),
    ],
)
def test_a_first_kernel_is_launched_when_the_gpu_opens(build, capability, error, outcome, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError(error)

    answers = {
        "is_available": True,
        "device_count": 1,
        "init": None,
        "set_device": None,
        "get_device_name": "Card",
        "get_arch_list": ["sm_80"],
        "get_device_capability": capability,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(Failure, match=f"^{outcome}"):
        open_platform(Accelerator(type="cuda"))


@pytest.mark.parametrize(
    ("kind", "capability", "fast"), [(Cuda, (7, 5), False), (Cuda, (8, 0), True), (Rocm, (7, 5), True)]
)
def test_bfloat16_is_fast_from_ampere_on(kind, capability, fast):
    gpu = SimpleNamespace(index=0, module=SimpleNamespace(get_device_capability=lambda _: capability))
    assert kind.has_fast_bfloat16(gpu) is fast


@pytest.mark.parametrize(("dtype", "expected"), [("bfloat16", [("Bfloat16Emulated", None)]), ("auto", [])])
def test_slow_bfloat16_is_reported_without_stopping_the_worker(dtype, expected, saved, monkeypatch):
    monkeypatch.setattr(Emulated, "has_fast_bfloat16", lambda _: False)
    with started(saved("flux"), model={"dtype": dtype}, fallbackPolicy="Fail") as rank_worker:
        assert reasons(rank_worker) == expected


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node of 96 CPUs, with none of the user's settings. Call it with the cgroup's line and its files."""
    for name in (
        *cpus._THREAD_VARIABLES,
        *rank_process._ALLOCATOR_VARIABLES,
        "TORCHINDUCTOR_COMPILE_THREADS",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr(host_memory, "PROC", tmp_path)
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)

    def write(membership, files):
        for name, text in (files | {"cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("membership", "files", "threads", "compilers"),
    [
        ("0::/", {"cpu.max": "800000 100000"}, 4, 4),
        ("0::/pod/one", {"pod/cpu.max": "50000 100000", "pod/one/cpu.max": "max 100000"}, 1, 1),
        ("0::/", {"cpu.max": "max 100000"}, 24, 32),
        ("3:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "350000", "cpu/cpu.cfs_period_us": "100000"}, 2, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 24, 32),
    ],
    ids=["v2", "v2, the pod's limit", "v2, no limit", "v1", "v1, no limit"],
)
def test_two_ranks_share_the_cpu_quota(membership, files, threads, compilers, node):
    node(membership, files)
    assert (cpus.compute_threads(48, 2), cpus.compile_processes(2)) == (threads, compilers)


def rank_environment(monkeypatch):
    monkeypatch.setattr(rank_process.subprocess, "Popen", lambda *_, env, **__: env)
    spec = spec_for(TOY, {"type": "emulated", "memoryBudget": "1Gi"}, offload=BOTH)
    return rank_process.spawn(0, SimpleNamespace(fileno=lambda: 9), spec)


def test_a_users_numbers_of_threads_win_over_the_quota(node, monkeypatch):
    node("0::/", {"cpu.max": "200000 100000"})
    assert rank_environment(monkeypatch)["TORCHINDUCTOR_COMPILE_THREADS"] == "2"
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "7")
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    assert rank_environment(monkeypatch)["TORCHINDUCTOR_COMPILE_THREADS"] == "7"
    assert cpus.compute_threads(6, 1) == 6


@pytest.mark.parametrize("variable", rank_process._ALLOCATOR_VARIABLES)
def test_a_users_allocator_setting_wins_under_any_of_its_names(variable, node, monkeypatch):
    assert rank_environment(monkeypatch)["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setenv(variable, "theirs")
    assert [value for name, value in rank_environment(monkeypatch).items() if "ALLOC_CONF" in name] == [
        "theirs"
    ]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_nccl_is_connected_with_collectives_as_large_as_a_block(backend, monkeypatch):
    largest, state, platform = {}, parallel_state.ParallelState(RankLayout(2, 2, 2)), Emulated()
    state.weight_group, state.tensor_group, state.context_group = "replicas", "slices", "tokens"
    platform.collective_backend, platform.device = backend, torch.device("meta")

    def note(kind, tensor, group):
        largest[kind, group] = max(largest.get((kind, group), 0), tensor.nbytes >> 20)

    monkeypatch.setattr(parallel_state.dist, "all_reduce", lambda whole, group: note("reduce", whole, group))
    monkeypatch.setattr(
        parallel_state.torch_compat, "all_gather", lambda whole, _, group: note("gather", whole, group)
    )
    monkeypatch.setattr(
        parallel_state.dist, "all_to_all_single", lambda whole, _, group: note("swap", whole, group)
    )
    state.connect(platform)
    uses = [("gather", "replicas"), ("reduce", "slices"), ("swap", "tokens"), ("gather", "tokens")]
    expected = dict.fromkeys(uses, 64) if backend == "nccl" else {}
    assert {key: size for key, size in largest.items() if size} == expected
