"""`make gpu-wheels`, and what `make gpu-check` leaves behind when a check fails or the run is cut short."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import features, full_size, gpu_check, pytest_results, split_video
from diffusion_api.spec import Accelerator
from diffusion_worker.platforms.emulated import Emulated
from tests.support import ROOT

pytestmark = pytest.mark.slow
# What torch, transformers, pytest and the other packages that docs/development.md asks for bring with them.
ON_THE_MACHINE = {"filelock", "huggingface-hub", "numpy", "packaging", "pillow", "pytest", "pyyaml", "regex"}
ON_THE_MACHINE |= {"requests", "safetensors", "torch", "tqdm", "transformers"}
LONG_CHECKS = ["quantization", "features", "ready", "disk-tier", "switches", "compilation", "pool-traffic"]
LONG_CHECKS += ["context-parallel"]


def rehearse(checks, folder):
    options = ["--accelerator=emulated", "--skip-tests", f"--output={folder / 'a.json'}", "--only", *checks]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_check", *options], cwd=ROOT, check=True)
    return json.loads((folder / "a.json").read_text())


@pytest.mark.exhaustive
def test_gpu_check_rehearses_its_timing_of_pools_and_features(tmp_path):
    result = rehearse(LONG_CHECKS, tmp_path)
    assert result["quantization"]["Q4_0, uncompiled: / bfloat16 (target: 1.15)"] > 0
    assert max(row.get("levelsApart", 0) for row in result["features"]) < 0.1
    assert set(features.CLIENTS) <= {name for row in result["features"] for name in row}
    assert result["ready"]["ready, 14Gi, reused, s"] > 0
    assert result["contextParallel"][split_video.ERROR] <= 1e-4


def test_gpu_check_rehearses_its_timing_on_the_emulated_platform(tmp_path):
    result = rehearse([name for name in gpu_check.CHECKS if name not in LONG_CHECKS], tmp_path)
    assert result["platform"] == "emulated"
    for family in ("flux", "wan"):
        settings = [(row["residentBlocks"], row["pinned"]) for row in result[family]["rows"]]
        assert settings == [(0, True), (3, True), (0, False)]
        assert all(row["deviceWeightBytes"] < result[family]["weightBytes"] for row in result[family]["rows"])
        assert [row.get("error") for row in result[family]["peers"]] == [None] * 6
    assert [row["sameBits"] for row in result["guidance"]] == [True] * len(result["guidance"])
    assert result["headline"]["Qwen-Image, all steps: our speed / cache-dit"] > 0
    assert result["compression"]["pinned bytes / plain (target: at most 0.72)"] <= 0.72
    assert set(result["steadyCalls"].values()) == {0}
    assert result["allgather"]["relativeError"] <= 1e-4
    assert json.loads((tmp_path / "a.trace.json").read_text())["traceEvents"]


def test_the_budgets_time_is_compared_with_the_resident_one_at_the_large_size():
    cases = [("14Gi", 1, 1.5), ("14Gi", 4, 1.1), (None, 1, 1.0)]
    rows = [{"budget": b, "lanes": n, "secondsAnImage": {1024: s, 512: 0.3}} for b, n, s in cases]
    assert (full_size.over_resident(rows), full_size.over_resident(rows[1:])) == (1.5, None)


def test_the_check_on_two_gpus_is_skipped_in_so_many_words_on_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Emulated, "device_count", 1)
    run = gpu_check.Run(Accelerator(type="emulated"), tmp_path / "a.json")
    assert run.perform(["context-parallel"]) == []
    assert run.result["checks"]["context-parallel"]["outcome"] == "skipped"
    assert "NOT RUN: A Wan 14B step on two GPUs needs two" in capsys.readouterr().out


def test_a_failed_check_is_saved_before_the_next_one_runs(tmp_path, monkeypatch):
    file, seen = tmp_path / "a.json", []
    checks = {"broken": lambda _: 1 / 0, "reader": lambda _: seen.append(file.read_text()), "last": id}
    monkeypatch.setattr(gpu_check, "CHECKS", checks)
    assert gpu_check.Run(Accelerator(type="emulated"), file).perform(list(checks)) == ["broken"]
    saved = json.loads(seen[0])["checks"]
    assert [entry["outcome"] for entry in saved.values()] == ["failed", "unfinished", "not run"]
    assert "division by zero" in saved["broken"]["error"]


@pytest.mark.exhaustive
def test_a_failed_test_is_saved_and_printed_even_if_pytest_is_killed(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import os\ndef test_fails(): assert 1 == 2\ndef test_is_killed(): os.kill(os.getpid(), 9)\n"
    )
    env = {"PYTHONPATH": str(ROOT), pytest_results.FILE_VARIABLE: str(tmp_path / "results")}
    command = [sys.executable, "-m", "pytest", "-p", pytest_results.__name__]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == -9
    assert "assert 1 == 2" in done.stdout
    result = json.loads((tmp_path / "results").read_text())
    assert (result["test"], result["outcome"]) == ("test_a.py::test_fails", "failed")


@pytest.mark.download
def test_the_wheels_need_nothing_that_a_machine_with_torch_and_transformers_lacks(tmp_path):
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")
    subprocess.run([tmp_path / "requirements/gpu-wheels", sys.executable, "3.12"], check=True)
    wheels = list(distributions(path=[os.fspath(file) for file in tmp_path.glob(".wheels/3.12/*.whl")]))
    brought = {canonicalize_name(wheel.name) for wheel in wheels}
    needed = {
        canonicalize_name(need.name)
        for wheel in wheels
        for need in map(Requirement, wheel.requires or ())
        if not need.marker or need.marker.evaluate({"python_version": "3.12", "extra": ""})
    }
    assert "diffusers" in brought
    assert needed - brought <= ON_THE_MACHINE


def test_every_test_module_that_a_check_names_exists():
    named = {
        name
        for check in gpu_check.CHECKS.values()
        for name in getattr(check, "keywords", {}).get("modules", ())
    }
    assert len(named) > 5
    assert [name for name in named if not any(ROOT.glob(f"tests/worker/**/test_{name}.py"))] == []
