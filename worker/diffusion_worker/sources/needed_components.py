"""Finds out which components the offered workflows of a modular pipeline use, so that no other is downloaded.

Only diffusers' blocks know that. The supervisor must not import torch, and the others may import diffusers
only once they know the model's files. So a short child process answers, and the cache keeps what it says.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model
from diffusion_worker.software import software_digest
from diffusion_worker.sources import cache_ledger

_PROGRAM = "diffusion_worker.pipelines.list_components"
_NOTES = Path(cache_ledger.FOLDER, "components")
# Any other field of the model may affect the answer.
_SOURCES = {"uri", "config_uri", "components", "loras", "lora_folder"}


def find(index: Mapping[str, Any], model: Model, cache: Path) -> frozenset[str]:
    """`index` is in the form of model_index.json. Raises the Failure of a pipeline that cannot be served."""
    fields = model.model_dump(mode="json", exclude=_SOURCES, exclude_defaults=True)
    replaced = sorted(name for name, override in model.components.items() if override.uri)
    question = json.dumps({"index": index, "model": fields, "replaced": replaced}, sort_keys=True)
    note = cache / _NOTES / hashlib.sha256((software_digest() + question).encode()).hexdigest()
    with suppress(OSError, ValueError, TypeError):
        return frozenset(json.loads(note.read_text()))
    answer = json.loads(_ask(question))
    if error := answer.get("error"):
        raise Failure(Reason[error["reason"]], error["message"], error["component"])
    with suppress(OSError):  # A read-only cache still serves.
        cache_ledger.publish(note, json.dumps(answer["components"]))
    return frozenset(answer["components"])


@lru_cache(64)
def _ask(question: str) -> str:
    # -P keeps the working folder out of the path from which modules are imported.
    command = [sys.executable, "-P", "-m", _PROGRAM]
    child = subprocess.run(command, input=question, capture_output=True, text=True, check=False)
    if child.returncode or not child.stdout:
        cause = (child.stderr.strip().splitlines() or [f"exit code {child.returncode}"])[-1]
        raise Failure(Reason.LOAD_FAILED, f"The pipeline's workflows could not be listed: {cause}")
    return child.stdout.splitlines()[-1]
