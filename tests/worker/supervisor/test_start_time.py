"""What shortens a worker's start, and how the report accounts for it."""

import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest

from diffusion_worker.host import read_ahead
from diffusion_worker.pipelines import building
from diffusion_worker.sources import fetcher, model_files
from diffusion_worker.sources.base import Folders
from diffusion_worker.supervisor import compile_cache, supervisor
from tests.worker.harness import (
    BOTH,
    component,
    config_for,
    difference,
    generate,
    load_plain,
    plain,
    spec_for,
    started,
)
from tests.worker.pod import pod
from tests.worker.rank.budgets import budgeted, least_for

pytestmark = pytest.mark.slow


def test_a_budget_loads_each_model_once_and_pins_only_what_is_streamed(saved):
    budget = least_for(saved("flux")) + 2**30
    with (
        mock.patch.object(building, "build_pipeline", wraps=building.build_pipeline) as build,
        started(saved("flux"), **budgeted(budget)) as rank_worker,
    ):
        dit = component(rank_worker, "transformer")
        assert (build.call_count, dit.resident_blocks, dit.pinned_bytes) == (1, dit.blocks, 0)
        assert difference(generate(rank_worker), plain(load_plain(saved("flux")))) <= 1e-4


def test_only_the_weights_that_will_be_loaded_are_read_ahead(saved, tmp_path):
    folder = shutil.copytree(saved("flux"), tmp_path / "model")
    weights = set(folder.glob("*/*.safetensors"))
    for unused in ("flux.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"):
        (folder / unused).touch()
    model = spec_for(folder).model
    files = fetcher.fetch(model, Folders(folder, folder), lambda _: None)
    assert set(model_files.weight_paths(model, files)) == weights


@pytest.mark.parametrize(("free", "expected"), [(10**6, 2500), (2000, 1000)])
def test_reading_ahead_takes_at_most_half_of_the_free_memory(free, expected, tmp_path, monkeypatch):
    sizes, sendfile = [], os.sendfile
    monkeypatch.setattr(read_ahead, "_RANGE_BYTES", 100)
    monkeypatch.setattr(read_ahead.host_memory, "room", lambda: mock.Mock(free=free))
    monkeypatch.setattr(os, "sendfile", lambda *arguments: sizes.append(sendfile(*arguments)))
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(1250))
    for thread in read_ahead.ReadAhead().start([tmp_path / name for name in ("a", "missing", "b")]):
        thread.join()
    assert sum(sizes) == expected


async def test_the_report_and_the_metrics_give_each_stages_time(saved):
    began = time.monotonic()
    async with pod(saved("flux"), offload=BOTH) as running:
        elapsed, seconds = time.monotonic() - began, dict(running.report.stage_seconds)
        await running.draw()
        assert running.report.stage_seconds == seconds
        sample = running.supervisor.metrics.registry.get_sample_value
        assert sample("diffusion_worker_stage_seconds", {"stage": "Loading"}) == seconds["Loading"]
    assert list(seconds) == ["Starting", "Planning", "Loading", "WarmingUp"]
    assert 0 < sum(seconds.values()) - seconds["Starting"] < elapsed


async def test_ranks_that_imported_too_little_are_replaced_once_the_checkpoint_is_known(saved, monkeypatch):
    monkeypatch.setattr(
        supervisor, "optional_packages", lambda folders, _: frozenset(["torchao"][: len(folders)])
    )
    with mock.patch.object(supervisor, "RankProcess", wraps=supervisor.RankProcess) as process:
        async with pod(saved("flux"), offload=BOTH) as running:
            assert difference(await running.draw(), plain(load_plain(saved("flux")))) <= 1e-4
    assert [call.args[1].packages for call in process.call_args_list] == [set(), {"torchao"}]


def compiling(claim="cache", **fields):
    model = {"uri": "hf://a/b"} | ({"cacheClaimName": claim} if claim else {})
    return config_for("/", model=model, **{"compile": True} | fields)


def test_compiled_graphs_are_kept_in_the_cache_pvc_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    assert compile_cache.folder_for(compiling(claim=None), tmp_path) is None
    assert compile_cache.folder_for(compiling(compile=False), tmp_path) is None
    folder = compile_cache.folder_for(compiling(), tmp_path)
    assert (folder.is_dir(), folder.is_relative_to(tmp_path)) == (True, True)


def test_a_cache_pvc_that_cannot_be_written_does_not_stop_a_worker(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    (tmp_path / "file").touch()
    assert compile_cache.folder_for(compiling(), tmp_path / "file") is None
    assert "cannot be kept" in caplog.text


_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("STATUS")); }
int cuDeviceGet(int *device, int index) { *device = 10 + index; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return printf("context %d", device) < 0; }
"""
_OPEN = """
import sys
from diffusion_worker.rank.process import cuda_driver
cuda_driver._LIBRARY = sys.argv[1]
with cuda_driver.opening_early(sys.argv[2], 1):
    assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    ("accelerator", "status", "expected"),
    [("cuda", 0, "context 11"), ("cuda", 100, ""), ("cuda", None, ""), ("rocm", 0, "")],
)
@pytest.mark.sample(every=4)
def test_the_gpu_is_opened_before_torch_is_imported_and_errors_are_left_to_torch(
    accelerator, status, expected, tmp_path
):
    if status is not None:
        compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "driver.so"]
        subprocess.run(compiler, input=_DRIVER, text=True, check=True)
    command = [sys.executable, "-c", _OPEN, tmp_path / "driver.so", accelerator]
    done = subprocess.run(command, env=os.environ | {"STATUS": str(status)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, expected, "")
