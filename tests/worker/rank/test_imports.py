"""Real processes import torchao only for a model that needs it, and log no warning of an unused package."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch

from tests.specs import resource
from tests.support import BIN, levels_apart, pixels_of
from tests.worker.harness import BOTH, load_plain, plain
from tests.worker.process import launched
from tests.zoo import PICTURE, PROMPT

pytestmark = pytest.mark.slow
# Python then logs a line for each module that it imports, in the process and in its children.
LIST_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
OUR_LINE = re.compile(r"Listening on |\S+ \S+ (INFO |WARNING (Falling back|A warm-up))")
REQUEST = {"prompt": PROMPT, "size": "32x32", "num_inference_steps": 3, "seed": 7}


def spec(folder, model=None, **fields):
    model = {"uri": f"file://{folder}"} | (model or {})
    return {"model": model, "accelerator": {"type": "emulated"}, "offload": BOTH} | fields


def imports_torchao(log):
    """Even a refused import is listed, so this looks for one of its modules."""
    return bool(re.search(r"(?m)^import time:.*\| +torchao\.quantization$", log))


def foreign_lines(log):
    return [
        line for line in log.splitlines() if not line.startswith("import time:") and not OUR_LINE.match(line)
    ]


def image_from(worker, **fields):
    answer = worker.draw(**REQUEST, **fields)
    assert answer.is_success, answer.text
    return pixels_of(answer.json()["data"][0]["b64_json"])[None]


@pytest.mark.parametrize("command", ["diffusionctl plan", "diffusion-worker preflight"])
@pytest.mark.sample(every=2)
def test_planning_imports_no_torchao_and_prints_no_warning(command, saved):
    program, verb = command.split()
    done = subprocess.run(
        [BIN / program, verb, "-f", "-"],
        input=json.dumps(resource("a", spec(saved("wan-i2v")))),
        env=os.environ | LIST_IMPORTS,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, foreign_lines(done.stderr), imports_torchao(done.stderr)) == (0, [], False)


def test_a_worker_with_a_lora_and_a_budget_imports_no_torchao_and_logs_no_warning(saved, loras, tmp_path):
    fields = {
        "accelerator": {"type": "emulated", "memoryBudget": "1Gi"},
        "serving": {"limits": {"maxPixels": 32 * 32}},
    }
    with launched(
        tmp_path, spec(saved("flux"), {"loras": loras[0][:1]}, **fields), env=LIST_IMPORTS
    ) as worker:
        assert levels_apart(image_from(worker.ready(), lora={"name": "a"}), loras[1]["a", 1.0]) <= 1
    assert (foreign_lines(worker.log), imports_torchao(worker.log)) == ([], False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["int8", "fp8-dynamic"])
def test_a_worker_imports_torchao_only_to_multiply_in_fp8(method, saved, tmp_path):
    fields = spec(saved("wan-i2v"), quantization=method)
    fields["model"]["dtype"] = "bfloat16"
    with launched(tmp_path, fields, env=LIST_IMPORTS) as worker:
        worker.ready()
    assert (foreign_lines(worker.log), imports_torchao(worker.log)) == ([], method == "fp8-dynamic")


@pytest.mark.exhaustive
def test_a_checkpoint_that_torchao_quantised_is_served(saved, tmp_path):
    from diffusers import FluxTransformer2DModel, TorchAoConfig
    from torchao.quantization import Int8WeightOnlyConfig

    folder, config = shutil.copytree(saved("flux"), tmp_path / "model"), Int8WeightOnlyConfig(version=2)
    FluxTransformer2DModel.from_pretrained(
        saved("flux") / "transformer", quantization_config=TorchAoConfig(config), dtype=torch.float32
    ).save_pretrained(folder / "transformer")
    with launched(tmp_path, spec(folder)) as worker:
        assert (
            levels_apart(image_from(worker.ready()), plain(load_plain(folder, dtype=torch.float32), PICTURE))
            <= 1
        )
