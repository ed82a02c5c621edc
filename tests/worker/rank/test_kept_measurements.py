"""A later start takes its measurements from the cache, and no record can do harm."""

import json
import os
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.pool_rank import PoolRank
from diffusion_worker.pipelines import building
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.rank import measurement_keys
from diffusion_worker.rank.fitting import memory_profiler
from diffusion_worker.rank.fitting.device_limit import DeviceLimit
from diffusion_worker.rank.measurement_keys import digest
from diffusion_worker.rank.measurements import Measurements
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.sources import cache_ledger, fetcher
from diffusion_worker.sources.base import Folders
from tests.support import levels_apart
from tests.worker.harness import (
    component,
    config_for,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    started,
)
from tests.worker.pod import pod
from tests.worker.rank.auto import LIMITED, MIB, REQUEST, SMALL, auto, heavy_flux
from tests.worker.rank.budgets import budgeted
from tests.zoo import PICTURE

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@dataclass(frozen=True)
class Rate:
    value: float


def kept(cache, subject="a", value=1.5):
    measurements = Measurements(cache, subject)
    measurements.keep("rate", Rate(value), "link")
    measurements.save()


def recalled(cache, subject="a"):
    measurements = Measurements(cache, subject)
    rate = measurements.recall("rate", Rate, "link")
    measurements.save()
    return rate


def records(cache):
    return list((cache / cache_ledger.MEASUREMENTS).iterdir())


def test_a_value_is_recalled_only_for_what_it_depends_on(tmp_path):
    kept(tmp_path, value=float("inf"))
    assert (recalled(tmp_path), recalled(tmp_path, "b")) == (Rate(float("inf")), None)
    assert Measurements(tmp_path, "a").recall("rate", Rate, "another link") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("1.5", "1.6"),
        lambda _: "",
        lambda _: "[]",
        lambda _: "[" * 100_000,
        lambda _: '{"checksum": 1, "values": 2}',
    ],
)
def test_a_damaged_record_is_ignored_and_replaced(tmp_path, damage):
    kept(tmp_path)
    (record,) = records(tmp_path)
    record.write_text(damage(record.read_text()))
    assert recalled(tmp_path) is None
    kept(tmp_path)
    assert recalled(tmp_path) == Rate(1.5)


def test_the_record_of_another_start_is_ignored_under_our_name(tmp_path):
    kept(tmp_path)
    (ours,) = records(tmp_path)
    kept(tmp_path, "b")
    (theirs,) = set(records(tmp_path)) - {ours}
    theirs.replace(ours)
    assert recalled(tmp_path) is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_record_that_is_no_file_is_ignored(tmp_path, make):
    kept(tmp_path)
    (record,) = records(tmp_path)
    record.unlink()
    make(record)
    assert recalled(tmp_path) is None


def test_a_cache_that_cannot_be_written_keeps_nothing(tmp_path):
    (cache := tmp_path / "cache").touch()
    kept(cache)
    assert recalled(cache) is None


def test_a_read_only_cache_is_still_read(tmp_path):
    kept(tmp_path)
    refusal = OSError("Read-only file system")
    with mock.patch.object(cache_ledger, "publish", side_effect=refusal):
        kept(tmp_path, value=2)
    assert recalled(tmp_path) == Rate(1.5)


def test_after_a_start_that_died_with_a_record_the_next_one_measures(tmp_path):
    kept(tmp_path)
    assert Measurements(tmp_path, "a").recall("rate", Rate, "link")
    assert [recalled(tmp_path), recalled(tmp_path)] == [None, Rate(1.5)]


def test_the_least_recently_used_records_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_ledger, "MOST_MEASUREMENTS", 2)
    kept(tmp_path, "a")
    kept(tmp_path, "b")
    for record in records(tmp_path):
        os.utime(record, (1, 1))
    recalled(tmp_path, "a")
    kept(tmp_path, "c")
    assert [bool(recalled(tmp_path, subject)) for subject in "abc"] == [True, False, True]


def test_every_rank_holds_what_the_first_has_read(tmp_path):
    def rank(number, first_holds=None):
        def gather(own):
            return [own if isinstance(own, str) or not number else first_holds, own]

        return Measurements(tmp_path / str(number), "a", mock.Mock(rank=number, all_gather_object=gather))

    for number in (0, 1):
        (measurements := rank(number, {})).keep("rate", Rate(1.5))
        measurements.save()
    assert (len(records(tmp_path / "0")), (tmp_path / "1").exists()) == (1, False)
    values = json.loads(records(tmp_path / "0")[0].read_text())["values"]
    assert rank(1, values).recall("rate", Rate) == Rate(1.5)


def key_of(folder, platform=None, **fields):
    config = config_for(folder, **{"offload": {"mode": "auto"}} | fields)
    files = fetcher.fetch(config.model, Folders(folder, folder), lambda _: None)
    info = inspect_pipeline(files, config.model)
    return digest(measurement_keys.of_start(config, info, files, platform or Emulated()))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def fine_tune(base, folder):
    shutil.copytree(base, folder)
    for path in folder.glob("transformer/*.safetensors"):
        save_file({name: 1.1 * tensor for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    edit(folder / "transformer/config.json", _name_or_path="somebody/else")
    return folder


@slow
def test_the_key_follows_all_that_changes_memory_and_nothing_else(saved, loras, tmp_path, monkeypatch):
    base, tuned = saved("flux"), fine_tune(saved("flux"), tmp_path / "tuned")
    keys = [key_of(base)]
    assert key_of(tuned, serving={"aliases": ["b"], "queueSize": 3}) == keys[0]
    other = Emulated()
    other.device_name = "Another"
    keys += [
        key_of(base, other),
        key_of(base, model={"dtype": "bfloat16"}),
        key_of(base, model={"vaeTiling": True}),
        key_of(base, model={"loras": loras[0][:1]}),
        key_of(base, serving={"limits": {"maxImages": 2}}),
        key_of(base, serving={"maxConcurrentRequests": 2}),
        key_of(base, accelerator={"type": "emulated", "memoryBudget": "1Gi"}),
        key_of(base, attentionBackend="_native_math"),
    ]
    edit(tuned / "tokenizer_2/tokenizer_config.json", model_max_length=9)
    keys.append(key_of(tuned))
    edit(tuned / "vae/config.json", force_upcast=False)
    keys.append(key_of(tuned))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    keys.append(key_of(base))
    assert len(set(keys)) == len(keys)


@contextmanager
def watched(folder, cache, **fields):
    """A started rank, with how often it has built its pipeline and run its largest request."""
    largest = memory_profiler.run_largest_request
    with (
        mock.patch.object(building, "build_pipeline", wraps=building.build_pipeline) as build,
        mock.patch.object(memory_profiler, "run_largest_request", wraps=largest) as measure,
        started(folder, cache_folder=cache, **fields) as rank_worker,
    ):
        yield rank_worker, build.call_count, measure.call_count


@slow
def test_a_fine_tune_skips_every_trial_and_keeps_the_budget(saved, tmp_path):
    base = saved(heavy_flux)
    tuned, weights = fine_tune(base, tmp_path / "tuned"), (base / "transformer").glob("*.safetensors")
    fields = auto(64 * MIB, serving=LIMITED, memoryBudget=sum(path.stat().st_size for path in weights) - 1)
    with watched(base, tmp_path, **fields) as (first, _, trials):
        measured = first.report()
        assert (measured.measurements, trials) == ("measured", 1)
    with watched(tuned, tmp_path, **fields) as (second, loads, trials):
        assert difference(generate(second, REQUEST), plain(load_plain(tuned), REQUEST)) <= 1e-4
        report = second.report()
        assert (report.measurements, loads, trials, reasons(second)) == ("reused", 1, 0, [])
        assert report.budget.activation_bytes == measured.budget.activation_bytes
        assert report.budget.peak_bytes <= report.budget.budget_bytes
        assert (report.reruns, component(second, "transformer").resident_bytes > 0) == (0, True)


@slow
def test_a_pools_second_fine_tune_reuses_what_the_first_has_measured(saved, tmp_path):
    folders = {"a": saved("flux"), "b": fine_tune(saved("flux"), tmp_path / "tuned")}
    with ExitStack() as undo:
        rank = PoolRank(Emulated(capacity=64 * MIB), undo, cache=tmp_path)
        reports = [rank.load(name, folder, serving=SMALL) for name, folder in folders.items()]
        assert [report.measurements for report in reports] == ["measured", "reused"]
        for name, folder in folders.items():
            pixels = rank.run(name, RequestParams("generate", REQUEST, 7))
            assert levels_apart(pixels, plain(load_plain(folder), REQUEST)) <= 1


def change_trials(cache, change):
    """Make the record wrong in a way that its checksum does not show."""
    (record,) = records(cache)
    values = json.loads(record.read_text())["values"]
    for trial in values.values():
        change(trial)
    record.write_text(json.dumps({"checksum": digest([record.stem, values]), "values": values}))


WRONG = {
    "other requests": lambda trial: trial.update(requests="other"),
    "no room": lambda trial: trial["profile"].update(need=2**40),
}


@slow
@pytest.mark.parametrize("wrong", WRONG)
@pytest.mark.sample("other requests")
def test_a_start_that_a_record_misleads_measures_again(wrong, saved, tmp_path):
    folder, fields = saved("flux"), budgeted("1Gi")
    with started(folder, cache_folder=tmp_path, **fields):
        change_trials(tmp_path, WRONG[wrong])
    for expected in ("measured", "reused"):
        with started(folder, cache_folder=tmp_path, **fields) as rank_worker:
            assert (rank_worker.report().measurements, reasons(rank_worker)) == (expected, [])


@slow
def test_room_is_left_for_the_kernels_that_the_skipped_request_would_load(saved, tmp_path):
    folder, fields = saved("flux"), budgeted("1Gi")
    with started(folder, cache_folder=tmp_path, **fields):
        change_trials(tmp_path, lambda trial: trial.update(context=MIB))
    with started(folder, cache_folder=tmp_path, **fields) as rank_worker:
        assert rank_worker.report().budget.context_bytes == MIB


@slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_lack_of_room_is_kept_unless_another_process_may_have_caused_it(is_shared, saved, tmp_path):
    folder, fields = saved("flux"), auto(64 * MIB, serving=LIMITED)
    largest, errors = memory_profiler.run_largest_request, [RuntimeError("CUDA error: out of memory")]

    def failing_once(*arguments):
        if errors:
            raise errors.pop()
        return largest(*arguments)

    with (
        mock.patch.object(DeviceLimit, "is_shared", return_value=is_shared),
        mock.patch.object(memory_profiler, "run_largest_request", failing_once),
        started(folder, cache_folder=tmp_path, **fields) as first,
    ):
        assert "Chose no offload" not in first.report().choice
    with watched(folder, tmp_path, **fields) as (second, _, trials):
        assert ("Chose no offload" in second.report().choice, trials) == (is_shared, int(is_shared))


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "parallel", [{"dataParallelSize": 2}, {"tensorParallelSize": 2}, {"dataParallelSize": 2, "useHsdp": True}]
)
async def test_ranks_reuse_a_record_together_and_give_it_up_together(parallel, saved, tmp_path):
    folder, fields = saved("flux"), budgeted("1Gi", parallel=parallel)
    image = plain(load_plain(folder))
    for expected in ("measured", "reused", "measured"):
        async with pod(folder, cache_folder=tmp_path, **fields) as running:
            assert running.supervisor.report.measurements == expected
            assert difference(await running.draw(PICTURE, 7), image) <= 1e-4
        if expected == "reused":
            change_trials(tmp_path, WRONG["other requests"])
