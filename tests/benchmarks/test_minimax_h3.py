"""The example for MiniMax-H3, on sparse files of the model's full size."""

import pytest

from benchmarks import minimax_h3
from diffusion_worker.planner.recommendation import CONTEXT_BYTES

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
GIB = 2**30


def test_the_example_fits_a_gpu_of_24_gib_with_its_activations(tmp_path):
    report = minimax_h3.plan(tmp_path, "24Gi")
    sizes = {part["name"]: round(part["weightBytes"] / GIB) for part in report["components"]}
    assert sizes == {"text_encoder": 62, "transformer": 62, "vae": 10, "audio_vae": 1}
    assert (report["error"], report["fallbackReasons"], report["recommendation"]["fits"]) == (None, [], True)
    assert report["deviceBytes"] + max(minimax_h3.activations(124).values()) + CONTEXT_BYTES < 24 * GIB
