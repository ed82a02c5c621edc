"""Decides whether a pipeline uses a safety checker that comes from another package, as Cosmos 3 does.

Such a checker is no part of the model, and fetches its own weights. Standard and modular pipelines have the
same setting for it.
"""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.pipelines.facts.pipeline_classes import SAFETY_PACKAGES
from diffusion_worker.weights.single_file.inspection import SAFETY_CHECKER

log = logging.getLogger(__name__)
NAME = "enable_safety_checker"


def resolve(title: str, defaults: Mapping[str, Any], index: Mapping[str, Any], disabled: bool) -> bool | None:
    """The setting's value, or None if it is not among the `defaults` of the class that `title` names.

    `disabled` is model.disableSafetyChecker. Raises a Failure if the checker is needed and cannot be had.
    """
    if NAME not in defaults:
        if disabled:
            message = f"model.disableSafetyChecker sets {NAME}, and {title} has no such setting. Remove it."
            raise Failure(Reason.PIPELINE_UNSUPPORTED, message)
        return None
    is_on = not disabled and bool(index.get(NAME, defaults[NAME]))
    package = next((name for start, name in SAFETY_PACKAGES.items() if title.startswith(start)), None)
    if is_on and package and not find_spec(package):
        message = (
            f"{title} checks prompts and videos with the package {package}, which this image lacks. Use an "
            "image that has it or, if the model's licence allows, set model.disableSafetyChecker: true."
        )
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message, SAFETY_CHECKER)
    return is_on


def warn_of_no_checker(title: str) -> None:
    log.warning("%s runs without its safety checker, as the spec or its index asks", title)
