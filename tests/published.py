"""The published checkpoint that the demo serves."""

import pytest

from diffusion_api.spec import Model
from diffusion_worker.sources import selection
from diffusion_worker.sources.hub_cache import CachedRepository
from tests.support import ROOT
from tests.worker.harness import load_plain, plain

REPOSITORY = "google/ddpm-cifar10-32"


def skip_without_hub(printed):
    """`printed` is the demo's output."""
    if f"so {REPOSITORY} is left out" in printed:
        pytest.skip(f"NOT RUN: the Hub cannot be reached, and no earlier run has downloaded {REPOSITORY}.")


def plain_frog():
    """The demo's image as plain diffusers makes it, from the files that the demo downloaded."""
    repository = CachedRepository(ROOT / ".local/hub-cache", REPOSITORY)
    pipeline = load_plain(
        repository.find("main", selection.pipeline(REPOSITORY, Model(uri=f"hf://{REPOSITORY}"))).path
    )
    return plain(pipeline, {"num_inference_steps": 50}, seed=6)[0]
