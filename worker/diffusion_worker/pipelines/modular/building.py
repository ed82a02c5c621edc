"""Builds a modular pipeline from local folders.

diffusers' own loaders follow the index to other repositories and paths, and only warn of a component that
does not load. So the pipeline is given no place to load from, and each component is handed to it.
"""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.pipelines.modular import config_paths
from diffusion_worker.pipelines.modular.workflows import Offer
from diffusion_worker.sources.pipeline_layout import PipelineLayout
from diffusion_worker.weights import libraries

# The first logs a traceback for each block that an error or a cancellation passes through, and the second a
# warning for each new guider. The worker logs the errors that matter itself.
_NOISY_LOGGERS = ("diffusers.modular_pipelines.modular_pipeline", "diffusers.guiders.guider_utils")


def build(offer: Offer, layout: PipelineLayout, models: Mapping[str, nn.Module]) -> Any:
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    others = {
        name: _load(offer, name, layout.folder(name)) for name in offer.components if name not in models
    }
    pipeline = offer.pipeline_class(blocks=copy.deepcopy(offer.blocks), modular_config_dict=_settings(offer))
    pipeline.register_components(**models, **others)
    return pipeline


def _settings(offer: Offer) -> dict[str, Any]:
    names = (each.name for each in offer.blocks.expected_configs)
    return {name: copy.deepcopy(offer.index[name]) for name in names if name in offer.index}


def _load(offer: Offer, name: str, folder: Path) -> Any:
    """A component that has no weights, such as a tokenizer or a scheduler."""
    entry = offer.index.get(name) or [None]
    declared = next(each.type_hint for each in offer.blocks.expected_components if each.name == name)
    kind: Any = libraries.stock_class(*entry) if all(entry) else declared
    options = {}
    if kind.__module__.startswith("transformers"):
        config_paths.check(name, kind, folder)
        options["trust_remote_code"] = False
    try:
        return kind.from_pretrained(str(folder), local_files_only=True, **options)
    except Exception as error:
        raise Failure(Reason.LOAD_FAILED, f"{name} cannot be loaded: {describe(error)}", name) from error
