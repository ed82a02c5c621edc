"""The safety checkers of pipelines that refuse to run without one, such as PAN2 and Cosmos 3.

Such a checker is no part of the model. It comes from a package of its own, and fetches its own weights.
"""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.pipelines.facts.modular_blocks import SAFETY_PACKAGES, SAFETY_SETTING
from diffusion_worker.pipelines.modular.workflows import Offer
from diffusion_worker.weights.single_file.inspection import SAFETY_CHECKER

log = logging.getLogger(__name__)
NO_CHECKER = (
    "model.disableSafetyChecker is for modular pipelines that need a safety checker from another package, "
    "and this one does not. Remove it."
)


class SafetyChecker:
    """One model's checker, which its lanes share. Raises a Failure if it is needed and cannot be had."""

    def __init__(self, offer: Offer, disabled: bool) -> None:
        self._title, self._loaded = offer.pipeline_class.__name__, None
        defaults: Mapping[str, Any] = {each.name: each.default for each in offer.blocks.expected_configs}
        self._is_declared = SAFETY_SETTING in defaults
        if disabled and not self._is_declared:
            raise Failure(Reason.PIPELINE_UNSUPPORTED, NO_CHECKER)
        self._is_on = self._is_declared and not disabled and {**defaults, **offer.index}[SAFETY_SETTING]
        package = SAFETY_PACKAGES.get(offer.blocks.model_name)
        if self._is_on and package and not find_spec(package):
            message = (
                f"{self._title} checks prompts and videos with the package {package}, which this image "
                "lacks. Use an image that has it or, if the model's licence allows, set "
                "model.disableSafetyChecker: true."
            )
            raise Failure(Reason.PIPELINE_UNSUPPORTED, message, SAFETY_CHECKER)

    def switch_off_if_asked(self, pipeline: Any) -> None:
        if self._is_declared and not self._is_on:
            log.warning("%s runs without its safety checker, as the spec or its index asks", self._title)
            pipeline.disable_safety_checker()

    def give_to(self, pipeline: Any) -> None:
        """The first call loads it, so a pipeline that is only planned downloads nothing."""
        if not self._is_on:
            return
        if self._loaded is None:
            try:
                pipeline.enable_safety_checker()
            except Exception as error:
                message = f"The safety checker cannot be loaded: {describe(error)}"
                raise Failure(Reason.LOAD_FAILED, message, SAFETY_CHECKER) from error
            self._loaded = pipeline.safety_checker
        pipeline.safety_checker = self._loaded
