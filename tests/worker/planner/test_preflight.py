"""Whatever stops a worker stops the preflight too, with the same reason, unless only a run can show it."""

import re
import shutil
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import save_file

from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure, Reason, ReasonKind
from diffusion_worker.planner import preflight
from diffusion_worker.requests.checks import check_defaults
from diffusion_worker.sources.base import Folders
from tests import unusual_pipelines
from tests.cli.planning import planned, run
from tests.mock_hub import REPO, Hub, contents
from tests.support import TOY
from tests.worker.harness import BOTH, config_for, spec_for, started
from tests.worker.lora.trainers import ATTENTION, control, ordinary, update
from tests.worker.weights.damage import FATAL

pytestmark = pytest.mark.slow

# The fatal reasons that the table below does not hold, and why. A new reason must go here or in the table.
ONLY_A_RUNNING_WORKER = {
    "need the device": {
        *("AcceleratorMissing", "DriverTooOld", "DeviceUnsupported", "DeviceOutOfMemory", "PinningStuck"),
        "DeviceTooSmall",
        "Fp8Unsupported",
        "NotImplemented",  # A plug-in's device cannot measure its memory.
    },
    "need the weights to move or compute": {"BackendFailed", "WarmupFailed", "CompileFailed"},
    "concern a change to a worker that serves": {"LiveChangeFailed", "RestartNeeded"},
}
RAISED_BY_SHARED_CODE = {"ConfigUnreadable", "ModelAccessDenied", "DiskFull", "CacheNotWritable"}
RAISED_BY_THE_KERNEL = {"HostOutOfMemory"}  # Its own tests are below.
RAISED_BY_THE_OPERATOR = {
    "NameConflict",
    "ModelNameTaken",
    "PoolFull",
    "InvalidPodTemplate",
    "PreflightFailed",
    "ChildRejected",
    "RolledBack",
    "WorkerImageTooOld",
}


@dataclass
class Case:
    """A start that fails: the spec's fields, and a change to the model's folder or a LoRA's tensors."""

    reason: str
    fields: dict = field(default_factory=dict)
    family: object = "flux"
    damage: object = None
    lora: object = None


def defaults(family="flux", limits=None, **values):
    return Case("InvalidDefault", {"serving": {"defaults": values, "limits": limits or {}}}, family)


def overriding(**components):
    return Case("InvalidComponentOverride", {"model": {"components": components}})


CASES = {name: Case(reason, damage=damage) for name, (damage, reason, _) in FATAL.items()} | {
    "an odd size": defaults(size="63x63"),
    "a side beyond the positions": defaults("z-image", size="2052x32"),
    "frames for an image model": defaults(frames=9),
    "a frame rate for an image model": defaults(fps=8),
    "an odd number of frames": defaults("wan21", frames=10),
    "guidance that is ignored": defaults("qwen-image", guidance=4),
    "guidance that is no argument": defaults(unusual_pipelines.ddpm, guidance=4),
    "an unknown warm-up parameter": Case("InvalidDefault", {"serving": {"warmup": {"params": {"x": 1}}}}),
    "no model": Case("ModelNotFound", {"model": {"uri": "file:///absent"}}),
    "no LoRA": Case(
        "ModelNotFound", {"model": {"loras": [{"name": "a", "uri": "pvc://absent/a", "default": True}]}}
    ),
    "a LoRA for another family": Case("LoraFailed", family="sdxl", lora=ordinary),
    "a LoRA of another width": Case("LoraFailed", lora=lambda: update(f"{ATTENTION}.to_q", outputs=8)),
    "a LoRA of an unknown kind": Case("LoraFailed", lora=lambda: {f"{ATTENTION}.to_q.oft": torch.ones(2)}),
    "a Control LoRA": Case("LoraFailed", lora=control),
    "a LoRA for a model with no prompts": Case("LoraFailed", family="dit", lora=ordinary),
    "no such variant": Case("CheckpointFileMissing", {"model": {"variant": "bf16"}}),
    "a damaged scheduler": Case(
        "LoadFailed", damage=lambda folder: (folder / "scheduler/scheduler_config.json").write_text("{")
    ),
    "no such component": overriding(transformr={}),
    "no such blocks": overriding(transformer={"blocks": ["single_blocks"]}),
    "nothing to offload": Case("NotStreamable", {"offload": BOTH | {"components": ["text_encoder"]}}, "dit"),
    "an unknown platform": Case(
        "PlatformUnknown", {"accelerator": {"type": "cdua", "resourceName": "a.b/c"}}
    ),
    "attention that the platform lacks": Case("AttentionBackendUnsupported", {"attentionBackend": "sage"}),
    "attention that the model lacks": Case(
        "AttentionBackendUnsupported", {"attentionBackend": "_native_math"}, "sdxl"
    ),
    "an odd split": Case("ParallelismUnsupported", {"parallel": {"tensorParallelSize": 3}}),
    "tokens with no plan": Case("ParallelismUnsupported", {"parallel": {"contextParallelSize": 2}}, "sd3"),
    "a budget below the weights": Case(
        "MemoryBudgetTooSmall",
        {"accelerator": {"type": "emulated", "memoryBudget": 1}, "serving": {"limits": {"maxPixels": 1024}}},
    ),
    "a fallback that is not allowed": Case(
        "DtypeMismatch", {"model": {"dtype": "bfloat16"}, "fallbackPolicy": "Fail"}
    ),
    "a required store without a PVC": Case(
        "HostStoreUnavailable",
        {
            "offload": None,
            "legacyOffload": {
                "enableDistributedLayerwiseOffload": True,
                "dloUseAllgather": False,
                "hostWeightRuntimeMode": "required",
            },
        },
    ),
}


def start_worker(folder, **fields):
    """Start as a rank does, and then check the defaults as the supervisor does."""
    with started(folder, **fields) as rank_worker:
        serving = config_for(folder, **fields).serving_within(dict(rank_worker.report().budget or {}))
        check_defaults(serving, rank_worker.capabilities)


def run_preflight(folder, memory_limit=None, cache=None, **fields):
    return preflight.check(spec_for(folder, **fields), Folders(folder, cache or folder), False, memory_limit)


def failure_of(action, *args, **fields):
    with pytest.raises(Failure) as raised:
        action(*args, **fields)
    return raised.value


@pytest.mark.parametrize("name", CASES)
def test_what_stops_a_worker_stops_the_preflight_with_the_same_reason(name, saved, tmp_path):
    case = CASES[name]
    folder, fields = saved(case.family), {"offload": BOTH} | case.fields
    if case.damage:
        case.damage(folder := shutil.copytree(folder, tmp_path / "model"))
    if case.lora:
        save_file(case.lora(), path := tmp_path / "a.safetensors")
        fields["model"] = {"loras": [{"name": "a", "uri": f"file://{path}", "default": True}]}
    real, foreseen = (failure_of(action, folder, **fields) for action in (start_worker, run_preflight))
    assert (real.reason, foreseen.reason) == (case.reason, case.reason), (real, foreseen)
    if case.reason in ("InvalidDefault", "LoraFailed"):
        assert foreseen.message == real.message


def test_every_fatal_reason_is_foreseen_or_listed_as_an_exception():
    listed = RAISED_BY_SHARED_CODE.union(
        RAISED_BY_THE_KERNEL, RAISED_BY_THE_OPERATOR, *ONLY_A_RUNNING_WORKER.values()
    )
    fatal = {reason.value for reason in Reason if reason.kind is ReasonKind.FATAL}
    assert fatal - {case.reason for case in CASES.values()} == listed


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("flux", {"size": "36x32", "steps": 2, "guidance": 1}),
        ("wan21", {"size": "32x32", "frames": 9, "fps": 8}),
        (unusual_pipelines.lumina2, {"size": "36x32"}),  # Its configs say that sides are multiples of 16.
    ],
)
def test_defaults_that_a_worker_accepts_pass(family, values, saved):
    for action in (start_worker, run_preflight):
        action(saved(family), serving={"defaults": values})


def test_under_a_budget_a_default_may_pass_a_limit_that_is_not_set(saved):
    accelerator = {"type": "emulated", "memoryBudget": "1Gi"}
    run_preflight(saved("cogvideox"), accelerator=accelerator, serving={"defaults": {"frames": 261}})


def test_a_memory_limit_that_no_worker_fits_names_the_one_that_plan_gives():
    failure = failure_of(run_preflight, TOY, 340 * 2**20, offload=BOTH)
    report = planned(TOY, offload=BOTH, resources={"limits": {"memory": "340Mi"}})
    assert (failure.reason, failure.message) == ("HostOutOfMemory", report["error"]["message"])
    named = re.search(r"A limit of (\w+) would do", failure.message)[1]
    assert named == report["resources"]["limits"]["memory"]
    assert run_preflight(TOY, int(quantity(named)), offload=BOTH).fallback_reasons == []


@pytest.mark.parametrize(
    ("accelerator", "refused", "passed"), [("emulated", 483, 600), ("cuda", 71 + 1536, 1800)]
)
def test_the_lowest_memory_limit_is_above_what_real_workers_have_held(accelerator, refused, passed):
    fields = {"accelerator": accelerator, "offload": BOTH}
    assert failure_of(run_preflight, TOY, refused * 2**20, **fields).reason == "HostOutOfMemory"
    run_preflight(TOY, passed * 2**20, **fields)


@pytest.mark.parametrize(("family", "expected"), [("flux", False), ("wan22", True), ("cogvideox", True)])
def test_the_preflight_says_whether_a_model_makes_videos(saved, family, expected):
    assert run_preflight(saved(family)).makes_videos is expected


@pytest.fixture
def hub(saved, monkeypatch, tmp_path):
    """A repository with a model, a LoRA that fits it and one that does not. All are in `tmp_path` too."""
    folder = shutil.copytree(saved("flux"), tmp_path / "claim")
    save_file(ordinary(), folder / "good.safetensors")
    save_file(update(f"{ATTENTION}.to_q", outputs=8), folder / "bad.safetensors")
    with Hub(contents(folder)) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        yield hub


@pytest.mark.parametrize("lora_source", ["hf", "pvc", "file"])
@pytest.mark.parametrize("model_source", ["hf", "pvc"])
def test_loras_are_checked_for_every_mix_of_sources(model_source, lora_source, hub, tmp_path):
    uris = {"hf": f"hf://{REPO}", "pvc": "pvc://claim/.", "file": f"file://{tmp_path}/claim"}

    def check(suffix="", **lora):
        loras = [{"name": "a", "uri": uris[lora_source] + suffix} | lora]
        run_preflight(tmp_path, model={"uri": uris[model_source], "loras": loras})

    check(weightName="good.safetensors")
    assert str(failure_of(check, "-absent")).startswith("ModelNotFound: For the LoRA a: ")
    assert "weightName must pick one file" in failure_of(check).message
    assert failure_of(check, weightName="bad.safetensors").reason == "LoraFailed"


def test_of_a_remote_lora_only_the_header_is_read(hub, tmp_path):
    def check(file):
        lora = {"name": "a", "uri": f"hf://{REPO}", "weightName": file}
        run_preflight(tmp_path, cache=tmp_path / "cache", model={"uri": f"hf://{REPO}", "loras": [lora]})

    check("good.safetensors")
    assert "it is for another model" in failure_of(check, "bad.safetensors").message
    assert not (tmp_path / "cache").exists()


def test_pefts_config_is_fetched_with_its_weights(hub, tmp_path):
    config = b'{"init_lora_weights": "pissa"}'
    weights = (tmp_path / "claim/good.safetensors").read_bytes()
    hub.publish({"adapter_model.safetensors": weights, "adapter_config.json": config})
    model = {
        "uri": "pvc://claim/.",
        "loras": [{"name": "a", "uri": f"hf://{REPO}", "weightName": "adapter_model.safetensors"}],
    }
    assert "trained from pissa" in failure_of(run_preflight, tmp_path, model=model).message


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"serving": {"defaults": {"size": "63x63"}}}, "InvalidDefault"),
        ({"model": {"loras": [{"name": "a", "uri": "file:///absent"}]}}, "ModelNotFound"),
    ],
)
def test_plan_shows_the_failure_beside_its_figures(fields, reason):
    result = run(TOY, **fields)
    assert (result.exit_code, f"A worker would not start:\n  {reason}" in result.stdout) == (1, True)


def test_plan_leaves_out_a_lora_whose_pvc_is_not_here():
    result = run(TOY, model={"loras": [{"name": "a", "uri": "pvc://absent/a"}]})
    assert (result.exit_code, "The LoRA a is not checked" in result.stderr) == (0, True)
