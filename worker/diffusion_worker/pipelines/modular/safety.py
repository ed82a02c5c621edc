"""Loads or switches off the safety checker of a pipeline whose blocks refuse to run without one."""

from typing import Any

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.pipelines import safety_setting
from diffusion_worker.pipelines.modular.workflows import Offer
from diffusion_worker.weights.single_file.inspection import SAFETY_CHECKER


class SafetyChecker:
    """One model's checker, which its lanes share. Raises a Failure if it is needed and cannot be had."""

    def __init__(self, offer: Offer, disabled: bool) -> None:
        self._title, self._loaded = offer.pipeline_class.__name__, None
        defaults = {each.name: each.default for each in offer.blocks.expected_configs}
        self._is_on = safety_setting.resolve(self._title, defaults, offer.index, disabled)

    def switch_off_if_asked(self, pipeline: Any) -> None:
        if self._is_on is False:
            safety_setting.warn_of_no_checker(self._title)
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
