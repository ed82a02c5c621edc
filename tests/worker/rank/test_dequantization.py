"""A rank proves the kernels for quantised weights, and a block's passes and lanes share their results."""

import os
import signal

import numpy as np
import pytest
import torch

from diffusion_worker.acceleration import shared_operands
from diffusion_worker.compression.torch_codec import TorchCodec
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.planner import auto, preflight
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from diffusion_worker.weights.quantized import dequantization
from diffusion_worker.weights.quantized.quantized_weight import linear_weights
from tests.worker.acceleration.test_shared_passes import guided, separately
from tests.worker.harness import BOTH, config_for, generate, reasons, spec_for, started
from tests.worker.pod import pod
from tests.worker.quantized_samples import NAMES, sample
from tests.worker.rank.concurrency import concurrent, request, together

pytestmark = pytest.mark.slow
INT8 = {"quantization": "int8"}


@pytest.fixture
def made(monkeypatch):
    """Gets an entry for each weight that is dequantised."""
    weights, make = [], dequantization._make
    monkeypatch.setattr(dequantization, "_proved", {})
    monkeypatch.setattr(dequantization, "_make", lambda *args: weights.append(1) or make(*args))
    return weights


@pytest.fixture(scope="module")
def resident(saved):
    """The image, and the number of quantised weights."""
    with started(saved("flux"), **INT8) as rank_worker:
        return generate(rank_worker), len(linear_weights(rank_worker.runner.pipeline.transformer))


class Int8Codec(TorchCodec):
    launches = 0

    def dequantize(self, weight, plain):
        Int8Codec.launches += 1
        plain.copy_(weight.packed)

    def finish(self, product, scales, bias):
        product.copy_(product * scales.flatten() + (0 if bias is None else bias))


class Unsigned(Int8Codec):
    def dequantize(self, weight, plain):
        plain.copy_(weight.packed.view(torch.uint8))


class Fused(Int8Codec):
    def finish(self, product, scales, bias):
        product.copy_(product.double() * scales.flatten() + (0 if bias is None else bias))


def with_codec(codec):
    return type("WithKernels", (Emulated,), {"can_dequantize": True, "codec": lambda _: codec()})()


def test_a_proved_kernel_makes_every_operand(saved, resident, made):
    with started(saved("flux"), platform=with_codec(Int8Codec), **INT8) as rank_worker:
        made.clear()
        Int8Codec.launches = 0
        assert np.array_equal(generate(rank_worker), resident[0])
        assert (Int8Codec.launches, reasons(rank_worker)) == (len(made), [])
        assert made


@pytest.mark.sample("Fused")
@pytest.mark.parametrize(
    ("codec", "words"), [(Unsigned, "wrong bytes"), (Fused, "wrong bytes"), (TorchCodec, "did not run")]
)
def test_a_kernel_that_fails_its_proof_is_reported_and_not_used(codec, words, saved, resident, made):
    with started(saved("flux"), platform=with_codec(codec), fallbackPolicy="Fail", **INT8) as rank_worker:
        assert np.array_equal(generate(rank_worker), resident[0])
        assert reasons(rank_worker) == [("DequantizationUnfused", "transformer")]
        assert words in rank_worker.report().fallback_reasons[0].message


def _building_ends_the_process(index):
    Emulated.can_dequantize, Emulated.codec = True, lambda _: os.kill(os.getpid(), signal.SIGKILL)


def _the_kernel_loses_the_device(index):
    def codec(self):
        self._failed_assert = "an illegal memory access"
        raise RuntimeError(self._failed_assert)

    Emulated.can_dequantize, Emulated.codec = True, codec


@pytest.mark.exhaustive
@pytest.mark.parametrize("prepare", [_building_ends_the_process, _the_kernel_loses_the_device])
async def test_if_a_kernel_ends_a_rank_a_new_one_serves_without_it(prepare, saved):
    async with pod(saved("flux"), prepare=prepare, **INT8) as running:
        assert [each.reason for each in running.report.fallback_reasons] == ["DequantizationUnfused"]
        await running.draw()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_a_device_with_kernels_passes_the_proof_for_every_format(name, accelerator, made):
    platform = open_platform(config_for("/", accelerator).accelerator)
    if not platform.can_dequantize:
        pytest.skip("NOT RUN: it needs a GPU. `make gpu-check` runs it.")
    if name.endswith(("nf4", "fp4")):
        pytest.importorskip("bitsandbytes")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        assert dequantization.prove(sample(name, dtype), dtype, platform), dtype


def test_a_steps_passes_share_what_fits_of_a_blocks_operands(saved, resident, made):
    with started(saved("flux"), offload=BOTH, **INT8) as rank_worker:
        made.clear()
        alone = separately(rank_worker, guided())
        assert len(made) == 8 * resident[1]
        made.clear()
        assert np.array_equal(generate(rank_worker, guided()), alone)
        assert len(made) == 5 * resident[1]  # The first step's passes cannot be foretold.


def test_no_more_is_kept_than_a_share_of_the_devices_memory(saved, resident, made, monkeypatch):
    monkeypatch.setattr(shared_operands, "_SHARE_OF_MEMORY", 2**-16)
    device = {"type": "emulated", "deviceMemory": "1Gi"}
    with started(saved("flux"), device, offload=BOTH, **INT8) as rank_worker:
        made.clear()
        generate(rank_worker, guided())
        assert 5 * resident[1] < len(made) < 8 * resident[1]


def test_lanes_share_a_blocks_operands_and_keep_none_afterwards(saved, resident, made, monkeypatch):
    keepers = []
    monkeypatch.setattr(
        shared_operands,
        "KeptOperands",
        lambda size: keepers.append(dequantization.KeptOperands(size)) or keepers[-1],
    )
    requests = [request(seed=n, num_inference_steps=8) for n in range(3)]
    with concurrent(saved("flux"), **INT8) as rank_worker:
        alone = [rank_worker.runner.run_unchecked(each) for each in requests]
        made.clear()
        assert np.array_equal(together(rank_worker, requests), alone)
        assert len(made) <= 0.6 * 24 * resident[1]
        assert [keeper._operands for keeper in keepers] == [{}]


def test_a_plan_counts_the_largest_operand(saved):
    folder = saved("flux")
    report = preflight.check(spec_for(folder, **INT8), Folders(folder, folder), fetch=False)
    with started(folder, **INT8) as rank_worker:
        largest = max(weight.numel() for weight in linear_weights(rank_worker.runner.pipeline.transformer))
    config = config_for(folder, **INT8)
    (plan,) = auto.candidates(
        inspect_pipeline(fetcher.fetch(config.model, Folders(folder, folder), print), config.model),
        config,
        Emulated,
    )
    assert plan.device_bytes == sum(each.weight_bytes for each in report.components) + 4 * largest
