"""On a device that is not `cpu`, each feature gives the right image, and a steady step never waits for it.

A host synchronisation makes the host wait for the device: `item`, a copy to the host, a blocking copy from
the host, a shape that depends on values, or `synchronize`. One in each step would keep the host from running
ahead, and so from starting the next block's copy in time. Some schedulers and caches make their own.

Three waits remain. With staged weights, the compute thread waits until the staging thread has issued the
copy, and that thread waits for its buffers. In module mode, a change of DiT frees the first one's memory.
Under AllGather, a weight that a model uses outside its block is uploaded with a blocking copy.

What the strict device cannot run:
- HSDP. FSDP2 frees and refills storages in place, which needs an allocator, and Python cannot register one.
- Inductor, which generates no code for the device. Here torch.compile traces the blocks, and runs the graphs.
- A generator on the device, which Python cannot make, and so the few pipelines that need one.
- A GPU's own kernels: fused attention, torchao's, and NCCL. Collectives go over Gloo, with NCCL's rule that
  their tensors are on the device.
- Overlap. Work runs as it is issued, so a missing wait is for test_ordering.py to find.
"""

import asyncio
import pickle
import re
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from diffusion_api.reasons import Failure
from diffusion_worker.hooks import wrap
from diffusion_worker.requests.params import LoraChoice, RequestParams
from tests import modular_zoo, zoo
from tests.support import levels_apart
from tests.worker.acceleration.caches import CACHES, cache
from tests.worker.harness import BOTH, PHOTO, TOLERANCE, arguments_of, difference, load_plain, plain, started
from tests.worker.pod import FORKS, pod
from tests.worker.strategies import STRATEGIES
from tests.worker.strict import device, driver, runs
from tests.zoo import PICTURE

pytestmark = pytest.mark.slow

# Short embeddings make the text encoder and attention quick.
SHORT = PICTURE | {"max_sequence_length": 16}
GENERATE = RequestParams("generate", SHORT, 7)
MODULE, STAGED = BOTH | {"mode": "module"}, BOTH | {"pinMemory": False}
GATHER = BOTH | {"layerOptions": {role: {"weightTransfer": "allgather"} for role in BOTH["components"]}}
ONE_IMAGE = {"limits": {"maxPixels": 32 * 32}}
SMALL_IMAGES = ONE_IMAGE | {"defaults": {"size": "32x32"}}


class StrictProcess(ProcessPoolExecutor):
    """Calls a function in a process that has the strict device. No other test may see that device."""

    def __call__(self, function, *args, **kwargs):
        return self.submit(function, *args, **kwargs).result()

    def is_usable(self):
        with suppress(BrokenExecutor):
            return self(bool, 1)
        return False


@pytest.fixture(scope="module")
def strict():
    with StrictProcess(1, FORKS, driver.install) as process:
        yield process


@pytest.fixture(scope="module")
def expected(saved):
    return plain(load_plain(saved("flux")), SHORT)


def emulated(folder, requests, **fields):
    """The images of a worker with no offload on the CPU, with the attention that the strict device has."""
    with sdpa_kernel(SDPBackend.MATH), started(folder, **fields) as rank_worker:
        return [rank_worker.runner.run_unchecked(params) for params in requests]


def check(outcome, expected):
    """For Flux, whose steps make no synchronisation in plain diffusers."""
    assert difference(outcome.pixels, expected) <= TOLERANCE
    assert outcome.steady == []


def part(outcome, name="transformer"):
    return next(entry for entry in outcome.report.components if entry.name == name)


@pytest.mark.parametrize("family", zoo.FAMILIES)
@pytest.mark.sample("flux", "qwen-image", "wan21", "sdxl")
def test_a_streamed_family_waits_only_where_plain_diffusers_does(family, saved, strict):
    folder, arguments = saved(family), arguments_of(family)
    params = RequestParams("edit" if "image" in arguments else "generate", arguments, 7)
    (outcome,) = strict(runs.serve, folder, [params], offload=BOTH)
    assert difference(outcome.pixels, plain(load_plain(folder), arguments)) <= TOLERANCE
    assert outcome.report.fallback_reasons == []
    assert [sync for sync in outcome.steady if sync.ours] == []
    assert outcome.steady == strict(runs.syncs_of_plain_diffusers, folder, arguments)


# Qwen-Image's editors scale any image up, and this device's attention would need gigabytes for that.
# This device also lacks Inductor, which makes Wan-Animate-2's mask, and generators, which Helios needs.
BEYOND_STRICT = "image-(edit|layered)|animate|helios"


@pytest.mark.parametrize("name", [n for n in modular_zoo.FAMILIES if not re.search(BEYOND_STRICT, n)])
@pytest.mark.sample("modular-anima")
def test_a_modular_family_keeps_its_tensors_on_the_device(name, saved, strict):
    theirs, workflows = load_plain(saved(name)), modular_zoo.FAMILIES[name].workflows
    for workflow, pixels in strict(runs.every_workflow, saved(name), name).items():
        assert levels_apart(pixels, plain(theirs, workflows[workflow])) <= 1, workflow


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_gives_the_plain_image(strategy, saved, strict, expected):
    fields, backend, _ = STRATEGIES[strategy]
    (outcome,) = strict(runs.serve, saved("flux"), [GENERATE], **fields)
    check(outcome, expected)
    assert (outcome.report.backend, outcome.report.fallback_reasons) == (backend, [])


@pytest.mark.parametrize(
    ("offload", "model"),
    [
        (BOTH | {"layerOptions": {"dit": {"residentLayers": 1}}}, {"dtype": "bfloat16"}),
        (STAGED, {"components": {"transformer": {"dtype": "float16"}}}),
        (MODULE, {"components": {"text_encoder_2": {"dtype": "bfloat16"}}}),
    ],
    ids=["pinned and resident", "staged", "module"],
)
def test_weights_are_cast(offload, model, saved, strict):
    (outcome,) = strict(runs.serve, saved("flux"), [GENERATE], offload=offload, model=model)
    check(outcome, *emulated(saved("flux"), [GENERATE], model=model))


def test_a_component_comes_on_demand(saved, strict, expected):
    model = {"components": {"vae": {"onDemand": True}}}
    (outcome,) = strict(runs.serve, saved("flux"), [GENERATE], offload=BOTH, model=model)
    check(outcome, expected)
    assert part(outcome, "vae").streamed_bytes > 0


@pytest.mark.exhaustive
def test_a_member_returns_to_the_device_with_all_of_its_tensors(saved, strict):
    folders, params = [saved("sdxl"), saved("flux")], RequestParams("generate", PICTURE, 7)
    budget = {"type": "emulated", "memoryBudget": "1Gi"}
    errors, tiers, images = strict(runs.switch, folders, params, accelerator=budget, serving=SMALL_IMAGES)
    assert (errors, tiers) == ([None, None], ["host", "device"])
    for folder, image in zip(folders, images, strict=True):
        assert difference(image / 255, plain(load_plain(folder))) <= 1 / 255


def test_the_host_store_is_pinned_in_place(saved, strict, expected):
    fields, stores = {"offload": BOTH, "hostStore": {"claimName": "store"}}, []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as claims:
        (Path(claims) / "store").mkdir()
        for _ in range(2):
            (outcome,) = strict(runs.serve, saved("flux"), [GENERATE], claims=Path(claims), **fields)
            check(outcome, expected)
            assert (part(outcome).pinned_bytes > 0, outcome.report.fallback_reasons) == (True, [])
            stores.append(part(outcome).store)
    assert stores == ["built", "reused"]


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.sample("int8")
def test_quantised_weights_are_resident_streamed_and_take_turns(kind, saved, strict, expected):
    (quantised,) = emulated(saved("flux"), [GENERATE], quantization=kind)
    assert difference(quantised, expected) > TOLERANCE
    for offload in (None, BOTH, MODULE | {"pinMemory": False}):
        check(*strict(runs.serve, saved("flux"), [GENERATE], quantization=kind, offload=offload), quantised)


@pytest.mark.exhaustive
def test_fp8_products_stream_and_never_wait_for_the_device(saved, strict):
    fields = {"quantization": "fp8-dynamic", "model": {"dtype": "bfloat16"}}
    (resident,) = strict(runs.serve, saved("flux"), [GENERATE], **fields)
    check(*strict(runs.serve, saved("flux"), [GENERATE], offload=BOTH, **fields), resident.pixels)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_quantised_weight_is_used_outside_its_block(kind, saved, strict):
    """DiT's last layer calls the timestep embedder of its first block."""
    requests = [RequestParams("generate", arguments_of("dit"), 7)]
    (outcome,) = strict(runs.serve, saved("dit"), requests, quantization=kind, offload=BOTH)
    assert difference(outcome.pixels, *emulated(saved("dit"), requests, quantization=kind)) <= TOLERANCE


@pytest.mark.parametrize("backend", CACHES)
def test_a_block_cache_waits_only_to_decide_whether_to_skip(backend, saved, strict):
    steps = 6
    requests = [RequestParams("generate", SHORT | {"num_inference_steps": steps}, 7)]
    (outcome,) = strict(runs.serve, saved("flux"), requests, cache=cache(backend), offload=BOTH)
    assert difference(outcome.pixels, *emulated(saved("flux"), requests, cache=cache(backend))) <= TOLERANCE
    assert (outcome.report.cached_passes > 0, outcome.report.fallback_reasons) == (True, [])
    # MagCache decides from its table of ratios, on the host. The others read one number in a step.
    decisions = set() if backend == "mag_cache" else {("item", False)}
    assert {(sync.kind, sync.ours) for sync in outcome.steady} == decisions
    assert len(outcome.steady) <= steps - 2


def test_a_cached_prompt_returns_to_the_device(saved, strict, expected):
    outcomes = strict(
        runs.serve, saved("flux"), [GENERATE] * 2, cache={"promptEmbeddings": True}, offload=BOTH
    )
    check(outcomes[1], expected)
    assert outcomes[1].report.prompt_cache_hits == outcomes[0].report.prompt_cache_hits + 1


@pytest.mark.parametrize("offload", [BOTH, MODULE], ids=["layer", "module"])
@pytest.mark.sample("layer")
def test_each_request_gets_its_lora(offload, saved, strict, loras):
    adapters, images = loras
    choices = (LoraChoice("a", 1.0), LoraChoice("train", 0.5), None)
    requests = [RequestParams("generate", PICTURE, 7, (choice,) if choice else ()) for choice in choices]
    outcomes = strict(runs.serve, saved("flux"), requests, offload=offload, model={"loras": adapters})
    for choice, outcome in zip(choices, outcomes, strict=True):
        check(outcome, images[choice])


@pytest.mark.parametrize(("family", "offload"), [("flux", BOTH), ("sdxl", MODULE)])
@pytest.mark.sample(every=2)
def test_an_image_is_edited_and_inpainted(family, offload, saved, strict):
    edit, mask = PICTURE | {"image": PHOTO, "strength": 1.0}, Image.linear_gradient("L").resize(PHOTO.size)
    if family == "sdxl":  # Its img2img takes the size from the image.
        edit = {name: value for name, value in edit.items() if name not in ("width", "height")}
    requests = [
        RequestParams("edit", edit, 7),
        RequestParams("inpaint", PICTURE | edit | {"mask_image": mask}, 7),
    ]
    outcomes = strict(runs.serve, saved(family), requests, offload=offload)
    for outcome, image in zip(outcomes, emulated(saved(family), requests), strict=True):
        assert difference(outcome.pixels, image) <= TOLERANCE
        assert [sync for sync in outcome.steady if sync.ours] == []


def budgeted(size):
    return {"accelerator": {"type": "emulated", "memoryBudget": size}, "serving": ONE_IMAGE, "offload": BOTH}


def test_a_memory_budget_is_measured_and_spent_on_resident_blocks(saved, strict, expected):
    (outcome,) = strict(runs.serve, saved("flux"), [GENERATE], **budgeted("1Gi"))
    check(outcome, expected)
    assert 0 < outcome.report.budget.activation_bytes < 2**30
    assert part(outcome).resident_blocks == part(outcome).blocks


def test_a_memory_budget_that_is_too_small_is_refused(saved, strict):
    with pytest.raises(Failure, match=r"^MemoryBudgetTooSmall.*the least that works is"):
        strict(runs.serve, saved("flux"), [GENERATE], **budgeted("257Mi"))


def test_compiled_blocks_stream(saved, strict):
    folder, arguments = saved("dit"), arguments_of("dit")
    (outcome,) = strict(
        runs.serve, folder, [RequestParams("generate", arguments, 7)], compile=True, offload=BOTH
    )
    assert difference(outcome.pixels, plain(load_plain(folder), arguments)) <= TOLERANCE
    assert outcome.report.compilations > 0
    assert outcome.steady == strict(runs.syncs_of_plain_diffusers, folder, arguments)


@pytest.mark.parametrize(
    ("parallel", "offload"),
    [({"dataParallelSize": 2}, GATHER), ({"tensorParallelSize": 2}, BOTH)],
    ids=["AllGather", "tensor parallel"],
)
async def test_two_ranks_give_the_plain_image(parallel, offload, saved, expected, tmp_path):
    prepare = partial(runs.prepare_rank, tmp_path)
    async with pod(saved("flux"), prepare=prepare, parallel=parallel, offload=offload) as running:
        images = await asyncio.gather(running.draw(SHORT), running.draw(SHORT))
        assert running.report.platform == "strict"
    assert max(difference(image, expected) for image in images) <= TOLERANCE
    assert [pickle.loads((tmp_path / f"{rank}.syncs").read_bytes()) for rank in range(2)] == [[], []]


# The tests below show that those above can fail.


@pytest.mark.parametrize(
    ("statement", "kinds"),
    [
        ("x.sum().item()", ["item"]),
        ("bool(x[0])", ["item"]),
        ("x.tolist()", ["d2h"]),
        ("host.to('strict')", ["blocking h2d"]),
        ("host.to('strict', non_blocking=True)", ["blocking h2d"]),  # It is not pinned.
        ("torch.tensor([1.0], device='strict')", ["blocking h2d"]),
        ("x[[0, 1]]", ["blocking h2d"]),
        ("x[x > 0]", ["data-dependent shape"]),
        ("x.nonzero()", ["data-dependent shape"]),
        ("torch.strict.synchronize()", ["device synchronize"]),
        ("x * torch.tensor(2.0) + torch.arange(4, device='strict')", []),
    ],
)
def test_the_device_notices_a_synchronisation(statement, kinds, strict):
    assert strict(runs.syncs_of, statement) == kinds


@pytest.mark.parametrize("statement", ["x + host", "torch.cat([x, host])", "x @ host", "host[x.long()]"])
def test_the_device_refuses_to_mix_with_the_host(statement, strict):
    with pytest.raises(RuntimeError, match="same device"):
        strict(runs.syncs_of, statement)


def forget_the_pins(rank_worker, undo):
    undo.callback(device.pinned.update, set(device.pinned))
    device.pinned.clear()


def drain_at_each_block(rank_worker, undo):
    copier = rank_worker.runner.offload.pool.copier
    wrap(copier, "receive", lambda _: lambda events: copier.drain(), undo)


def leave_a_weight_on_the_host(rank_worker, undo):
    layer = rank_worker.runner.pipeline.transformer.x_embedder
    layer.weight = torch.nn.Parameter(layer.weight.cpu())


@pytest.mark.parametrize(
    ("fault", "kind"), [(forget_the_pins, "blocking h2d"), (drain_at_each_block, "stream synchronize")]
)
def test_a_synchronisation_in_the_engine_counts_as_ours(fault, kind, saved, strict):
    (outcome,) = strict(runs.serve, saved("flux"), [GENERATE], fault, offload=BOTH)
    assert {(sync.kind, sync.ours, sync.module.partition(".")[0]) for sync in outcome.steady} == {
        (kind, True, "diffusion_worker")
    }


def test_a_weight_that_is_left_on_the_host_fails_the_request(saved, strict):
    with pytest.raises(RuntimeError, match="same device"):
        strict(runs.serve, saved("flux"), [GENERATE], leave_a_weight_on_the_host, offload=BOTH)
