"""What a worker does with offload.compression, on a real pipeline in bfloat16."""

import asyncio
import os
import re
import signal
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure
from diffusion_worker.compression import format
from diffusion_worker.compression.torch_codec import TorchCodec
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.platforms.registry import platform_class
from diffusion_worker.rank import compression as rank_compression
from tests import zoo
from tests.worker.harness import BOTH, generate, reasons, started
from tests.worker.pod import pod
from tests.worker.rank.auto import REQUEST, SMALL

pytestmark = pytest.mark.slow
DIT = {"mode": "layer", "components": ["dit"]}
BFLOAT16 = {"dtype": "bfloat16"}
UNAVAILABLE = [("CompressionUnavailable", "transformer")]


def wide_flux():
    """Its DiT's blocks are large enough to shrink as real ones do."""
    pipeline = zoo.FAMILIES["flux"].build()
    dit = pipeline.transformer
    sizes = {"num_layers": 0, "num_single_layers": 12, "num_attention_heads": 8}
    pipeline.transformer = type(dit).from_config(dit.config, **sizes)
    return pipeline.to(torch.bfloat16)


@pytest.fixture(scope="module")
def folder(saved):
    return saved(wide_flux)


def fields(how="lossless", offload=DIT, **others):
    return {"offload": offload | {"compression": how}, "model": BFLOAT16, "serving": SMALL} | others


@pytest.fixture(scope="module")
def uncompressed(folder):
    """The image and the report without compression."""
    with started(folder, **fields("none")) as rank_worker:
        return generate(rank_worker, REQUEST), rank_worker.report()


@pytest.fixture
def is_right(uncompressed):
    return lambda rank_worker: np.array_equal(generate(rank_worker, REQUEST), uncompressed[0])


@pytest.fixture
def rates(monkeypatch):
    """Sets what the rank measures, so that no test depends on the clock."""

    def use(link, decode):
        monkeypatch.setattr(rank_compression, "pinned_rate", lambda *_: link)
        monkeypatch.setattr(rank_compression, "decode_rate", lambda *_: decode)
        monkeypatch.setattr("diffusion_worker.rank.fitting.block_profiler.pinned_rate", lambda *_: link)

    return use


def transformer(report):
    return next(part for part in report.components if part.name == "transformer")


def test_the_image_is_the_same_and_the_report_counts_real_bytes(folder, uncompressed, is_right):
    with started(folder, **fields(fallbackPolicy="Fail")) as rank_worker:
        assert is_right(rank_worker)
        ours, theirs = rank_worker.report(), uncompressed[1]
    assert 11 / 16 < transformer(ours).streamed_bytes / transformer(theirs).streamed_bytes < 0.72
    assert 11 / 16 < ours.host_bytes / theirs.host_bytes < 0.72
    assert ours.host_bytes == transformer(ours).pinned_bytes
    assert (
        ours.compression
        == f"Offloaded blocks are compressed to {ours.host_bytes / theirs.host_bytes:.3f} of their size."
    )
    assert (theirs.compression, ours.ring_bytes > theirs.ring_bytes) == (None, True)


def test_on_the_device_compression_changes_no_bit_of_the_image(folder, accelerator):
    images = []
    for how in ("none", "lossless"):
        with started(folder, accelerator, **fields(how, BOTH | {"mode": "module"})) as rank_worker:
            images.append(generate(rank_worker, REQUEST))
            said = rank_worker.report().compression
    assert np.array_equal(*images)
    assert ("compressed to" in said) == platform_class(accelerator).can_compress, said


@pytest.mark.parametrize(
    ("link", "decode", "said"),
    [
        (50e9, 700e9, "Offloaded blocks are compressed to"),
        (10e9, 1e9, "Blocks are plain: the device decodes only 0.1 times as fast as its link copies."),
    ],
    ids=["a GPU", "no link rate"],
)
def test_auto_compresses_only_if_decoding_is_far_faster_than_the_link(folder, rates, link, decode, said):
    rates(link, decode)
    with started(folder, **fields("auto", fallbackPolicy="Fail")) as rank_worker:
        assert rank_worker.report().compression.startswith(said)


def _does_not_build(self):
    raise RuntimeError("Failed to find C compiler.")


def _breaks_large_segments(self, stored, plain, layout, decode=TorchCodec._decode):
    decode(self, stored, plain, layout)
    plain[420_000::4096] ^= 1  # The sample that proves the kernels is smaller than that.


FAULTS = {
    "no build": (Emulated, "codec", _does_not_build, "the kernels did not run: .*C compiler"),
    "wrong bytes": (TorchCodec, "_decode", lambda *_: None, "the kernels gave wrong bytes"),
    "wrong for a block": (TorchCodec, "_decode", _breaks_large_segments, "did not decode to its own bytes"),
    "no kernels": (Emulated, "can_compress", False, "platform emulated has no kernels"),
}


@pytest.mark.sample("auto-no build", "lossless-wrong bytes", "auto-wrong for a block")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("how", ["auto", "lossless"])
def test_without_working_kernels_blocks_stay_plain_and_the_report_says_why(
    how, fault, folder, is_right, rates, monkeypatch
):
    *patch, why = FAULTS[fault]
    monkeypatch.setattr(*patch)
    rates(1e6, 1e9)
    with started(folder, **fields(how)) as rank_worker:
        assert re.match(f"Blocks are plain: .*{why}", rank_worker.report().compression)
        assert reasons(rank_worker) == (UNAVAILABLE if how == "lossless" else [])
        assert is_right(rank_worker)


def test_lossless_stops_a_start_that_may_not_fall_back(folder, monkeypatch):
    monkeypatch.setattr(Emulated, "codec", _does_not_build)
    with (
        pytest.raises(
            Failure, match=r"^CompressionUnavailable: transformer stays plain.*fallbackPolicy is Fail"
        ),
        started(folder, **fields(fallbackPolicy="Fail")),
    ):
        pass


def budget(size, how="auto", **others):
    return fields(how, accelerator={"type": "emulated", "memoryBudget": size}, **others)


@pytest.fixture(scope="module")
def least(folder):
    with pytest.raises(Failure) as raised, started(folder, **budget(1, "none")):
        pass
    return int(quantity(re.search(r"the least that works is (\w+)", raised.value.message)[1]))


@pytest.mark.sample("lossless-private")
@pytest.mark.parametrize("store", [False, True], ids=["private", "store"])
@pytest.mark.parametrize("how", ["auto", "lossless"])
def test_the_least_budget_for_plain_blocks_still_starts(how, store, folder, least, claims, rates, is_right):
    rates(1e6, 1e9)
    stored = {"hostStore": {"claimName": "store"}, "claims": claims} if store else {}
    with started(folder, **budget(least, how, **stored)) as rank_worker:
        assert is_right(rank_worker)
        report = rank_worker.report()
        assert report.compression == "Blocks are plain: the device has no room for the landing buffers."
        assert reasons(rank_worker) == (UNAVAILABLE if how == "lossless" else [])
        assert report.budget.peak_bytes <= least


def test_a_device_with_no_room_for_the_landing_buffers_still_starts(folder, least, rates, is_right):
    rates(1e6, 1e9)
    with started(
        folder, **fields("auto", accelerator={"type": "emulated", "deviceMemory": least})
    ) as rank_worker:
        assert is_right(rank_worker)
        assert "no room" in rank_worker.report().compression


@pytest.mark.sample("slow link")
@pytest.mark.parametrize("link", [1e6, 1e12], ids=["slow link", "fast link"])
def test_a_budget_compresses_resident_blocks_if_the_link_is_the_limit(
    link, folder, least, rates, is_right, monkeypatch
):
    rates(link, 1e10)
    monkeypatch.setattr(format, "SEGMENT_BYTES", 2**17)
    with started(folder, **budget(size := least + 2 * 2**20)) as rank_worker:
        assert is_right(rank_worker)
        report, pool = rank_worker.report(), rank_worker.lanes.offload.pool
        assert report.budget.peak_bytes <= size
        assert transformer(report).resident_blocks == len(pool.resident) > 0
        said = "resident blocks stay compressed" if link == 1e6 else "decoding would not make a step faster"
        assert said in report.compression


@pytest.mark.exhaustive
def test_a_lora_works_on_compressed_blocks(folder, tmp_path):
    generator = torch.Generator().manual_seed(0)
    layer = "transformer.single_transformer_blocks.3.attn.to_q"
    factors = {"lora_A": (2, 128), "lora_B": (128, 2)}
    save_file(
        {f"{layer}.{k}.weight": torch.randn(v, generator=generator) for k, v in factors.items()},
        file := tmp_path / "a.safetensors",
    )
    images, model = [], BFLOAT16 | {"loras": [{"name": "a", "uri": f"file://{file}"}]}
    for how in ("none", "lossless"):
        with started(folder, **fields(how, model=model, fallbackPolicy="Fail")) as rank_worker:
            images.append(generate(rank_worker, REQUEST, lora=("a", 1.0)))
            assert not np.array_equal(images[-1], generate(rank_worker, REQUEST))
    assert np.array_equal(*images)


def shared_bytes(process):
    """The memory of the file in which the rank groups share their weights, as one rank has touched it."""
    maps = psutil.Process(process.pid).memory_maps(grouped=False)
    return sum(each.rss for each in maps if "weights" in each.path)


async def test_rank_groups_share_one_compressed_copy(folder, uncompressed):
    async with pod(folder, **fields(parallel={"dataParallelSize": 2}, fallbackPolicy="Fail")) as running:
        for image in await asyncio.gather(running.draw(REQUEST), running.draw(REQUEST)):
            assert np.array_equal(image, uncompressed[0])
        pinned = running.part(rank=1).pinned_bytes
        assert running.part(rank=0).pinned_bytes == pinned < 0.72 * uncompressed[1].host_bytes
        assert all(pinned <= shared_bytes(process) < 1.05 * pinned for process in running.processes)


@pytest.mark.exhaustive
async def test_context_parallel_ranks_share_one_compressed_copy(folder, uncompressed):
    async with pod(folder, **fields(parallel={"contextParallelSize": 2}, fallbackPolicy="Fail")) as running:
        compressed, pinned = await running.draw(REQUEST), running.part(rank=1).pinned_bytes
        assert running.part(rank=0).pinned_bytes == pinned < 0.72 * uncompressed[1].host_bytes
        assert all(pinned <= shared_bytes(process) < 1.05 * pinned for process in running.processes)
    async with pod(folder, **fields("none", parallel={"contextParallelSize": 2})) as running:
        assert np.array_equal(compressed, await running.draw(REQUEST))


def _second_rank_decodes_wrongly(index):
    if index:
        TorchCodec._decode = _breaks_large_segments


@pytest.mark.exhaustive
async def test_if_one_rank_decodes_a_block_wrongly_all_start_again_plain(folder, uncompressed):
    spec = fields(parallel={"dataParallelSize": 2})
    async with pod(folder, prepare=_second_rank_decodes_wrongly, **spec) as running:
        assert running.reasons == UNAVAILABLE
        assert np.array_equal(await running.draw(REQUEST), uncompressed[0])


def _decoding_loses_the_device(index):
    def codec(self):
        self._failed_assert = "an illegal memory access"
        raise RuntimeError(self._failed_assert)

    Emulated.codec = codec


@pytest.mark.exhaustive
async def test_if_the_kernels_lose_the_device_a_new_rank_serves_plain_blocks(folder):
    async with pod(folder, prepare=_decoding_loses_the_device, **fields("auto")) as running:
        assert re.match("Blocks are plain: .*illegal memory access", running.report.compression)


def _building_ends_the_process(last, index):
    if index == last:
        Emulated.codec = lambda _: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.sample("1")
@pytest.mark.parametrize("ranks", [1, 2])
async def test_if_building_the_kernels_ends_a_rank_new_ones_serve_plain_blocks(ranks, folder, uncompressed):
    """Triton's LLVM aborts for a compute capability that it does not know, where torch's own kernels run."""
    spec = fields("auto", parallel={"dataParallelSize": ranks}, fallbackPolicy="Fail")
    async with pod(folder, prepare=partial(_building_ends_the_process, ranks - 1), **spec) as running:
        assert running.report.compression.startswith("Blocks are plain: the kernels ended their process")
        assert np.array_equal(await running.draw(REQUEST), uncompressed[0])
