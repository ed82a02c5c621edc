"""The program that `sources/needed_components.py` runs. It reads a question, and prints the answer."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure
from diffusion_api.spec import Model
from diffusion_worker.compat.optional_imports import importing, prepare_libraries
from diffusion_worker.sources.pipeline_layout import PipelineLayout


def answer(question: str) -> str:
    """The components that a modular pipeline loads, or why it cannot be served."""
    from diffusion_worker.pipelines.registry import adapter_for

    asked: dict[str, Any] = json.loads(question)
    layout = PipelineLayout(Path(), True, asked["index"], replaced=dict.fromkeys(asked["replaced"], Path()))
    try:
        adapter = adapter_for(layout, Model.model_validate({"uri": "", **asked["model"]}))
        adapter.check_servable()
        return json.dumps({"components": sorted(adapter.components)})
    except Failure as failure:
        error = {"reason": failure.reason.name, "message": failure.message, "component": failure.component}
        return json.dumps({"error": error})


if __name__ == "__main__":
    with importing():
        prepare_libraries(())
        sys.stdout.write(f"\n{answer(sys.stdin.read())}\n")
    sys.stdout.flush()
    os._exit(0)  # Tearing torch down would take another second.
