"""diffusionctl plan foresees the worker's report from headers."""

import json
import os
import re

import pytest
import yaml
from typer.testing import CliRunner

from diffusion_api.fields import quantity
from diffusion_cli.__main__ import app
from diffusion_worker.host import host_memory
from diffusion_worker.planner import recommendation
from diffusion_worker.planner.pool_estimate import PoolEstimate
from tests import zoo
from tests.cli.planning import planned, run
from tests.mock_hub import REPO, Hub, contents
from tests.specs import GATHER, resource
from tests.support import ROOT, TOY
from tests.worker.harness import BOTH, started

FORESEEN = (
    "name",
    "dtype",
    "placement",
    "backing",
    "blocks",
    "residentBlocks",
    "weightBytes",
    "nonBlockBytes",
    "residentBytes",
    "pinnedBytes",
)


def check_against_a_worker(folder, **fields):
    foreseen = planned(folder, **fields)
    with started(folder, **fields) as rank_worker:
        report = rank_worker.report().plain()
    for ours, theirs in zip(foreseen["components"], report["components"], strict=True):
        assert [ours[key] for key in FORESEEN] == [theirs[key] for key in FORESEEN]
    assert [(f["reason"], f["component"]) for f in foreseen["fallbackReasons"]] == [
        (f["reason"], f.get("component")) for f in report["fallbackReasons"]
    ]
    assert (foreseen["backend"], foreseen["ringBytes"]) == (report["backend"], report["ringBytes"])
    return foreseen


@pytest.mark.parametrize("family", [*zoo.FAMILIES, "modular-anima", "modular-flux3", "modular-minimax-h3"])
@pytest.mark.sample(every=3)
def test_bytes_and_reasons_equal_the_workers_over_the_zoo(family, saved):
    overrides = {"unet" if family == "sdxl" else "transformer": {"dtype": "bfloat16"}}
    offload = BOTH | {"layerOptions": {"dit": {"residentLayers": 1}}}
    foreseen = check_against_a_worker(saved(family), offload=offload, model={"components": overrides})
    assert [finding["reason"] for finding in foreseen["fallbackReasons"]] == ["DtypeMismatch"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"offload": BOTH | {"mode": "module"}},
        {"offload": BOTH | {"pinMemory": False}, "quantization": "int8"},
        {"offload": BOTH, "quantization": "fp8", "cache": {"backend": "mag_cache"}},
        {"legacyOffload": {"enableLayerwiseOffload": True, "hostWeightRuntimeMode": "preferred"}},
    ],
    ids=["no offload", "module", "int8", "fp8 and a cache that cannot work", "no store"],
)
@pytest.mark.sample(every=2)
def test_bytes_and_reasons_equal_the_workers_in_other_settings(fields, saved):
    check_against_a_worker(saved("wan21"), **fields)


def test_the_floor_is_a_steps_bytes_over_the_link_and_allgather_divides_it():
    alone = planned(TOY, "--link-rate", "1M", offload=BOTH)
    dit = next(part for part in alone["components"] if part["role"] == "dit")
    moving = dit["weightBytes"] - dit["nonBlockBytes"]
    assert (alone["stepBytes"], alone["stepFloorSeconds"]) == (moving, moving / 1e6)
    assert (
        planned(TOY, offload=GATHER, parallel={"dataParallelSize": 4})["stepBytes"] == alone["stepBytes"] // 4
    )


def test_context_parallel_ranks_hold_one_host_copy_and_each_copies_its_share():
    alone, split = (
        planned(TOY, offload=BOTH),
        planned(TOY, offload=GATHER, parallel={"contextParallelSize": 2}),
    )
    assert (split["ranks"], split["stepBytes"]) == (2, alone["stepBytes"] // 2)
    assert split["hostBytes"] - 2**30 <= alone["hostBytes"]  # The rest is /dev/shm.


def test_the_resources_that_it_names_foresee_no_staging_and_less_does():
    resources = planned(TOY, offload=BOTH)["resources"]
    assert quantity(resources["requests"]["memory"]) == quantity(resources["limits"]["memory"]) > 2**30
    tight = run(TOY, offload=BOTH, resources={"limits": {"memory": "100Mi"}})
    assert (tight.exit_code, "A worker would not start:\n  HostOutOfMemory" in tight.stdout) == (1, True)


def test_each_recommendation_fits_and_a_smaller_gpu_gets_a_slower_one(monkeypatch):
    monkeypatch.setattr(recommendation, "CONTEXT_BYTES", 0)
    best = [
        planned(TOY, "--gpu-memory", size)["recommendation"]
        for size in ("8M", "4550k", "4300k", "3400k", "1M")
    ]
    assert [b["offload"] and b["offload"]["mode"] for b in best] == [None, "layer", "layer", "layer", "layer"]
    assert [b["fits"] for b in best] == [True] * 4 + [False]
    assert [b["stepBytes"] for b in best] == sorted(b["stepBytes"] for b in best)
    for recommended in best[:4]:
        taken = planned(TOY, offload=recommended["offload"])["deviceBytes"]
        assert taken == recommended["deviceBytes"] <= recommended["weightsAllowanceBytes"]


def test_a_recommendation_names_no_component_that_the_model_lacks(saved):
    assert planned(saved("dit"), "--gpu-memory", "1k")["recommendation"]["offload"]["components"] == ["dit"]


def test_a_model_on_the_hub_is_read_by_ranges(monkeypatch, tmp_path):
    with Hub(contents(TOY)) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        remote = planned(TOY, "--model", f"hf://{REPO}", offload=BOTH)
    assert (remote["components"], remote["revision"]) == (planned(TOY, offload=BOTH)["components"], hub.main)
    assert (
        sum(sent for name, _, sent in hub.downloads if name.endswith(".safetensors")) < 1_000_000
    )  # Of 3.6 MB.
    assert quantity(remote["resources"]["requests"]["ephemeral-storage"]) > 2**30 + 3_000_000


def test_the_table_and_what_it_cannot_know():
    arguments = ["plan", "-f", f"{ROOT}/examples/demo/shapes-bf16.yaml", "--claims-dir", f"{ROOT}/examples"]
    lines = CliRunner().invoke(app, arguments).stdout.splitlines()
    assert ["transformer", "bfloat16", "streamed", "8", "0"] in [line.split()[:5] for line in lines]
    for start in (
        "  DtypeMismatch (transformer): ",
        "    Hint: ",
        "resources:",
        "Not known from headers: activations",
    ):
        assert any(line.startswith(start) for line in lines), start


@pytest.mark.parametrize(
    ("flags", "fields", "words"),
    [
        (["--gpu-memory", "24GB"], {}, "Write 24Gi"),
        (["--link-rate", "0"], {}, "above 0"),
        ([], {"model": {"uri": "pvc://absent/x"}}, "--claims-dir"),
        ([], {"parallel": {"tensorParallelSize": 3}}, "ParallelismUnsupported"),
        ([], {"offload": {"mode": "Layer"}}, "InvalidField"),
        ([], {"accelerator": {"memoryBudget": "1Mi"}}, "MemoryBudgetTooSmall"),
    ],
)
def test_bad_input_is_named(flags, fields, words):
    result = run(TOY, *flags, **fields)
    assert (result.exit_code > 0, words in result.output) == (True, True), result.output


def test_compute_seconds_shows_a_step_falling_from_the_links_time_to_computes():
    report = planned(TOY, "--link-rate", "1M", "--compute-seconds", "0.01", offload=BOTH)
    rows = report["stepTimes"]["withBudget"]
    assert report["stepTimes"]["planned"]["stepSeconds"] == pytest.approx(
        report["stepFloorSeconds"], rel=0.02
    )
    assert rows == sorted(rows, key=lambda row: -row["stepSeconds"])
    assert (rows[0]["deviceBytes"] <= report["deviceBytes"], rows[-1]["stepSeconds"]) == (
        True,
        pytest.approx(0.01),
    )
    assert "DEVICE WEIGHTS" in run(TOY, "--compute-seconds", "0.01", offload=BOTH).stdout


@pytest.mark.parametrize(("backend", "trips"), [("none", 1), ("cache_dit", 2)])
def test_two_passes_take_one_trip_unless_the_spec_rules_that_out(backend, trips):
    options = ("--link-rate", "1M", "--compute-seconds", "0.01", "--passes", "2")
    report = planned(TOY, *options, offload=BOTH, cache={"backend": backend})
    times = report["stepTimes"]
    assert (report["passes"], report["trips"], bool(report["separatePasses"])) == (2, trips, trips > 1)
    assert times["planned"]["stepSeconds"] == pytest.approx(trips * report["stepFloorSeconds"], rel=0.02)
    assert times["withBudget"][-1]["stepSeconds"] == pytest.approx(0.02)
    assert "Passes:  2 a step" in run(TOY, *options, offload=BOTH, cache={"backend": backend}).stdout


@pytest.mark.parametrize(("offload", "shards"), [(BOTH, 1), (GATHER, 3)], ids=["rank-local", "allgather"])
def test_context_parallel_ranks_share_the_compute_and_with_allgather_the_copies(offload, shards):
    def seconds(compute, **fields):
        report = planned(TOY, "--link-rate", "1M", "--compute-seconds", compute, **fields)
        return report["stepTimes"]["planned"]["stepSeconds"]

    split = {"offload": offload, "parallel": {"contextParallelSize": 3}}
    assert seconds("3000", **split) == pytest.approx(1000)
    assert seconds("0.001", **split) == pytest.approx(seconds("0.001", offload=BOTH) / shards, rel=0.02)
    text = run(TOY, "--compute-seconds", "3000", **split).stdout
    assert "Tokens:  split over 3 ranks" in text
    assert "expected to take 1e+03 s." in text


def test_a_broken_rule_gives_its_hint_once():
    result = run(TOY, parallel={"contextParallelSize": 2}, cache={"backend": "cache_dit"})
    assert result.output.count("Use cache.backend: first_block or mag_cache") == 1


def test_compute_seconds_says_when_nothing_is_streamed():
    assert "applies only to a DiT that is streamed" in run(TOY, "--compute-seconds", "1").stderr


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "250ms"])
def test_compute_seconds_must_be_a_time(text):
    assert run(TOY, f"--compute-seconds={text}").exit_code == 2


def test_a_plan_for_mode_auto_is_the_most_offloaded_and_says_so():
    assert planned(TOY, offload={"mode": "auto"})["components"] == planned(TOY, offload=BOTH)["components"]
    assert "each worker chooses for its own GPU" in run(TOY, offload={"mode": "auto"}).stdout


def test_a_plan_needs_nothing_that_only_linux_has(monkeypatch, tmp_path):
    """macOS has no /proc, no cgroups, other fields in psutil, and fewer functions in `os`."""
    expected = planned(TOY, "--gpu-memory", "2Gi", offload=BOTH, resources={"limits": {"memory": "8Gi"}})
    monkeypatch.setattr(host_memory, "PROC", tmp_path / "absent")
    monkeypatch.setattr(host_memory, "psutil", None)
    for name in (
        "sched_getaffinity",
        "posix_fadvise",
        "posix_fallocate",
        "memfd_create",
        "O_TMPFILE",
        "O_DIRECT",
    ):
        monkeypatch.delattr(os, name, raising=False)
    assert (
        planned(TOY, "--gpu-memory", "2Gi", offload=BOTH, resources={"limits": {"memory": "8Gi"}}) == expected
    )


def plan_pool(members, *flags, **fields):
    documents = [
        resource("shared", {"accelerator": {"type": "emulated"}} | fields) | {"kind": "DiffusionPool"}
    ]
    documents += [resource(name, {"pool": {"name": "shared"}} | spec) for name, spec in members.items()]
    return CliRunner().invoke(app, ["plan", "-f", "-", *flags], input=yaml.safe_dump_all(documents))


def test_a_pools_plan_counts_shared_weights_once_and_lets_broken_members_fail_alone(tmp_path):
    toy = {"model": {"uri": f"file://{TOY}"}}
    members = {
        "a": toy,
        "b": toy,
        "lost": {"model": {"uri": f"file://{tmp_path}/x"}},
        "bad": toy | {"image": "a"},
    }
    result = plan_pool(members, "-o", "json", "--link-rate=1M")
    report = json.loads(result.stdout)
    found = {each["name"]: each for each in report["members"]}
    weights = sum(each["weightBytes"] for each in planned(TOY)["components"])
    assert report["hostBytes"] == found["a"]["hostBytes"] == pytest.approx(weights, rel=0.05)
    assert found["b"]["switchSeconds"] == pytest.approx(weights / 1e6, rel=0.05)
    assert [found[name]["pinned"] for name in members] == [True, True, False, False]
    assert [found[name]["error"]["reason"] for name in ("lost", "bad")] == ["ModelNotFound", "PoolOwnsField"]
    assert result.exit_code == 1


def test_a_pools_plan_shows_placements_and_what_the_limit_pins(monkeypatch, tmp_path):
    monkeypatch.setattr(PoolEstimate, "_room", lambda self, _: 1.5 * self.pinned_bytes(["a"]))
    (tmp_path / "copy").symlink_to(TOY)
    members = {"a": {"model": {"uri": f"file://{TOY}"}}, "b": {"model": {"uri": f"file://{tmp_path}/copy"}}}
    result = plan_pool(members, "--gpu-memory=24Gi", resources={"limits": {"memory": "4Gi"}})
    assert result.exit_code == 0
    assert re.findall(r"(?m)^(\w) .* all on the GPU .* (yes|no) ", result.stdout) == [
        ("a", "yes"),
        ("b", "no"),
    ]
    assert "Under the limit of 4.0 GiB, 1 of them stay pinned together." in result.stdout
    assert "Pick a member with --name" in plan_pool(members, "--passes=2").output
