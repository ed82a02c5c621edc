"""A rank group's ranks share weights, order their collectives alike, and never wait for one that left."""

import json
import random
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from diffusion_worker.acceleration.shared_passes.separate import Separate
from diffusion_worker.request_error import RequestError
from tests.worker.harness import BOTH, difference, generate, load_plain, plain, started
from tests.worker.pod import pod
from tests.worker.rank.auto import LIMITED, MIB, auto
from tests.worker.rank.budgets import budgeted
from tests.worker.rank.test_ranks import (
    ALL,
    GATHER_BOTH,
    GATHER_DIT,
    HSDP,
    LONG,
    SPLIT,
    TWO,
    UNLIKE,
    check_requests,
)
from tests.zoo import PICTURE

pytestmark = pytest.mark.slow
TOKENS = {"contextParallelSize": 2}
GATHER_ENCODERS = BOTH | {"layerOptions": {"text_encoder": ALL}}
GUIDED = PICTURE | {"num_inference_steps": 4, "true_cfg_scale": 2.0, "negative_prompt": "rain"}


def log_order(folder, index):
    """Each gather and each block leaves a line, with the compute thread's collectives so far.

    Every rank dawdles in other places, so that an order which depends on timing would differ between them.
    """
    from diffusion_worker.compat.torch_compat import collectives_entered
    from diffusion_worker.offload.backends.allgather import AllGatherBackend
    from diffusion_worker.offload.backends.fsdp import FsdpBackend

    rng = random.Random(index)

    def logging(name, method):
        def logged(self, block, *args):
            time.sleep(rng.choice([0, 0, 0, 0.003]))
            ranks = self._context.parallel_state
            groups = filter(None, (ranks.context_group, ranks.tensor_group))
            if name != "fetch":
                with (folder / str(index)).open("a") as log:
                    print(json.dumps([name, block, sum(map(collectives_entered, groups))]), file=log)
            return method(self, block, *args)

        return logged

    for backend in (AllGatherBackend, FsdpBackend):
        for name in ("fetch", "gather", "run"):
            setattr(backend, name, logging(name, getattr(backend, name)))


def order(folder, rank, *names):
    lines = map(json.loads, (folder / str(rank)).read_text().splitlines())
    return [line for line in lines if line[0] in names]


ORDERED = {
    "two rank groups": (TOKENS | TWO, GATHER_BOTH),
    "unpinned": (TOKENS, GATHER_BOTH | {"pinMemory": False}),
    "only the encoders": (TOKENS | TWO, GATHER_ENCODERS),
    "layers and tokens": (TOKENS | SPLIT, GATHER_DIT),
    "layers in two rank groups": (SPLIT | TWO, GATHER_DIT),
    "hsdp": (TOKENS | TWO | HSDP, BOTH),
    "hsdp of slices": (SPLIT | TWO | HSDP, None),
}


@pytest.mark.parametrize("case", ORDERED)
@pytest.mark.sample("two rank groups")
async def test_all_ranks_launch_their_collectives_in_one_order(case, saved, tmp_path):
    parallel, offload = ORDERED[case]
    prepare = partial(log_order, tmp_path)
    async with pod(saved("flux"), prepare=prepare, parallel=parallel, offload=offload) as running:
        await check_requests(running, load_plain(saved("flux")), [*UNLIKE[1:3], GUIDED])
        layout = running.supervisor.config.parallel.layout
        await running.until(
            lambda: len({len(order(tmp_path, n, "gather")) for n in range(layout.ranks)}) == 1
        )
    gathers = [order(tmp_path, rank, "gather") for rank in range(layout.ranks)]
    assert len({tuple(block for _, block, _ in own) for own in gathers}) == 1
    for first, *others in layout.rank_groups:
        assert len({collectives for *_, collectives in gathers[first]}) > 1
        assert all(gathers[other] == gathers[first] for other in others)


async def test_one_rank_group_shares_its_weights_and_gathers_ahead_of_compute(saved, tmp_path):
    def mappings(process):
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:weights" in line}

    fields = {"parallel": TOKENS, "offload": GATHER_DIT}
    async with pod(saved("flux"), prepare=partial(log_order, tmp_path), **fields) as running:
        first, second = map(mappings, running.processes)
        assert len(first) == 1
        assert first == second
        (tmp_path / "0").write_text("")
        await running.draw(PICTURE | {"num_inference_steps": 1})
        for rank in (0, 1):
            part = running.part(rank=rank)
            assert 0.45 < part.streamed_bytes / (part.streamed_bytes + part.gathered_bytes) < 0.55
    events = [(name, block) for name, block, _ in order(tmp_path, 0, "gather", "run")]
    blocks = [block for name, block in events if name == "run"]
    assert len(blocks) > 3
    for block, following in zip(blocks, blocks[1:], strict=False):  # noqa: RUF007
        assert events.index(("gather", following)) < events.index(("run", block))


@pytest.mark.exhaustive
async def test_rank_local_streaming_shares_the_host_copy_too(saved):
    async with pod(saved("flux"), parallel=TOKENS, offload=BOTH) as running:
        maps = [Path(f"/proc/{process.pid}/maps").read_text().splitlines() for process in running.processes]
        first, second = ({line.split()[4] for line in own if "memfd:weights" in line} for own in maps)
        assert first
        assert first == second


@pytest.mark.exhaustive
async def test_blocks_that_a_step_cache_skips_are_not_gathered(saved):
    cache, steps = {"backend": "first_block", "options": {"threshold": 1}}, {"num_inference_steps": 20}
    moved = []
    for fields in ({}, {"cache": cache}):
        with started(saved("flux"), **fields) as alone:
            expected = generate(alone, PICTURE | steps)
        async with pod(saved("flux"), parallel=TOKENS, offload=GATHER_DIT, **fields) as running:
            before = running.part().gathered_bytes
            assert difference(await running.draw(PICTURE | steps), expected) <= 1e-4
            moved.append(running.part().gathered_bytes - before)
    assert moved[1] < 0.8 * moved[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("fields", [{"quantization": "int8"}, {"cache": {"promptEmbeddings": True}}], ids=str)
async def test_gathering_in_one_rank_group_gives_what_one_rank_gives(fields, saved):
    with started(saved("flux"), **fields) as alone:
        expected = generate(alone, GUIDED)
    async with pod(saved("flux"), parallel=TOKENS, offload=GATHER_BOTH, **fields) as running:
        for _ in range(2):
            assert difference(await running.draw(GUIDED), expected) <= 1e-4
        assert running.part().gathered_bytes > 0
        assert running.part("text_encoder_2").gathered_bytes > 0


@pytest.mark.exhaustive
async def test_a_lora_applies_to_gathered_blocks(saved, tmp_path):
    generator, layer = torch.Generator().manual_seed(0), "transformer.transformer_blocks.0.attn.to_q"
    width = load_plain(saved("flux")).transformer.inner_dim
    shapes = {f"{layer}.lora_A.weight": (2, width), f"{layer}.lora_B.weight": (width, 2)}
    factors = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    save_file(factors, file := tmp_path / "a.safetensors")
    model = {"loras": [{"name": "a", "uri": f"file://{file}"}]}
    with started(saved("flux"), model=model) as alone:
        expected, without = generate(alone, lora=("a", 1.0)), generate(alone)
    assert difference(expected, without) > 1e-3
    async with pod(saved("flux"), model=model, parallel=TOKENS, offload=GATHER_BOTH) as running:
        assert difference(await running.draw(lora=("a", 1.0)), expected) <= 1e-4
        assert difference(await running.draw(), without) <= 1e-4


def fail_alone(flag, index):
    """Rank 1 runs out of memory in the class that the flag names."""
    from diffusers.models.autoencoders.vae import Decoder
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
    from transformers.models.t5.modeling_t5 import T5Block

    def failing(kind, forward):
        def call(self, *args, **kwargs):
            if flag.exists() and flag.read_text() == kind.__name__:
                raise torch.OutOfMemoryError("injected")
            return forward(self, *args, **kwargs)

        return call

    for kind in (Decoder, FluxSingleTransformerBlock, T5Block) if index == 1 else ():
        kind.forward = failing(kind, kind.forward)


LONE = {
    "tokens": (TOKENS, GATHER_DIT, "FluxSingleTransformerBlock"),
    "layers": (SPLIT, None, "FluxSingleTransformerBlock"),
    "a gathered encoder": (TOKENS, GATHER_BOTH, "T5Block"),
}
OUT_OF_STEP = (
    "Rank 1 stopped within a step, and the rest of its rank group went on: its device ran out of memory."
)


@pytest.mark.parametrize("case", LONE)
@pytest.mark.sample("tokens")
async def test_a_rank_that_fails_alone_within_a_step_is_named_with_the_cause(case, saved, tmp_path):
    parallel, offload, kind = LONE[case]
    prepare = partial(fail_alone, flag := tmp_path / "flag")
    async with pod(saved("flux"), prepare=prepare, parallel=parallel, offload=offload) as running:
        flag.write_text("Decoder")  # No other rank waits for it there, so the worker goes on.
        with pytest.raises(RequestError) as raised:
            await running.draw()
        assert raised.value.code == "DeviceOutOfMemory"
        flag.write_text("")
        assert difference(await running.draw(), plain(load_plain(saved("flux")))) <= 1e-4
        flag.write_text(kind)
        with pytest.raises(RequestError) as raised:
            await running.draw()
        assert (raised.value.status, raised.value.code) == (500, "RankOutOfStep")
        assert (running.report.error.reason, running.report.error.message) == ("RankOutOfStep", OUT_OF_STEP)


@pytest.mark.exhaustive
@pytest.mark.parametrize("offload", [None, GATHER_DIT], ids=["no offload", "a gathered DiT"])
async def test_a_rank_that_fails_alone_before_the_first_step_stops_only_its_request(offload, saved, tmp_path):
    prepare = partial(fail_alone, flag := tmp_path / "flag")
    async with pod(saved("flux"), prepare=prepare, parallel=TOKENS, offload=offload) as running:
        flag.write_text("T5Block")
        with pytest.raises(RequestError) as raised:
            await running.draw()
        assert raised.value.code == "DeviceOutOfMemory"
        flag.write_text("")
        assert difference(await running.draw(), plain(load_plain(saved("flux")))) <= 1e-4


@pytest.mark.exhaustive
async def test_a_rank_that_fails_alone_in_the_warm_up_is_named(saved, tmp_path):
    (flag := tmp_path / "flag").write_text("FluxSingleTransformerBlock")
    async with pod(saved("flux"), prepare=partial(fail_alone, flag), parallel=TOKENS, fails=True) as running:
        assert running.report.error.reason in ("RankOutOfStep", "DeviceOutOfMemory")


def read_another_lora(link, index):
    """For rank 1 alone, the file is the one that `link` names, as if it had changed between two reads."""
    from diffusion_worker.lora import model_loras

    def as_it_is(file, _plain=model_loras._as_it_is):
        return _plain(file._replace(path=link.readlink()) if index and link.is_symlink() else file)

    model_loras._as_it_is = as_it_is


async def test_ranks_that_read_a_lora_differently_make_no_image_and_stay_in_step(saved, loras, tmp_path):
    (listed, pictures), link = loras, tmp_path / "link"
    (other,) = Path(listed[1]["uri"].removeprefix("file://")).glob("*.safetensors")
    fields = {"model": {"loras": listed}, "parallel": TOKENS, "offload": GATHER_BOTH}
    async with pod(saved("flux"), prepare=partial(read_another_lora, link), **fields) as running:
        for path, words in ((other, "A file changed"), (tmp_path / "gone", "For the LoRA a")):
            link.symlink_to(path)
            with pytest.raises(RequestError, match=words) as raised:
                await running.draw(lora=("a", 1.0))
            assert (raised.value.status, raised.value.code) == (400, "LoraFailed")
            link.unlink()
        assert difference(await running.draw(lora=("a", 1.0)), pictures["a", 1.0]) <= 1e-4


def run_out_on_trial(where, index):
    """Rank 1 runs out of memory in the trials of one placement, or in those that share guidance trips."""
    from diffusers.models.autoencoders.vae import Decoder
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
    from transformers.models.t5.modeling_t5 import T5Block

    from diffusion_worker.acceleration.shared_passes.guess import Guess
    from diffusion_worker.rank.fitting.trial import TrialRun
    from diffusion_worker.rank.startup import RankWorker

    entered = []

    def marking(method, applies):
        def marked(*args):
            entered.append(applies(*args))
            try:
                return method(*args)
            finally:
                entered.pop()

        return marked

    if where == "guess":
        Guess.run_block = marking(Guess.run_block, lambda *_: True)
    else:
        owner, name = (RankWorker, "_warm_up") if where == "warm-up" else (TrialRun, "measure")
        marked = marking(
            getattr(owner, name), lambda _, attempt, *__: attempt.plan.offload.strategy == "none"
        )
        setattr(owner, name, marked)
    kind = {"encoder": T5Block, "decoder": Decoder}.get(where, FluxSingleTransformerBlock)

    def forward(self, *args, _plain=kind.forward, **kwargs):
        if index == 1 and any(entered):
            raise torch.OutOfMemoryError("injected")
        return _plain(self, *args, **kwargs)

    kind.forward = forward


@pytest.mark.parametrize("where", ["block", "encoder", "decoder", "warm-up"])
@pytest.mark.sample("block")
async def test_auto_takes_the_next_placement_if_one_rank_runs_out_of_memory(where, saved):
    fields = auto(64 * MIB, serving=LIMITED) | {"parallel": TOKENS}
    async with pod(saved("flux"), prepare=partial(run_out_on_trial, where), **fields) as running:
        assert running.report.choice.startswith("Chose streaming only the text encoders")
        assert (running.supervisor._restart is None) == (where in ("encoder", "decoder"))
        assert difference(await running.draw(), plain(load_plain(saved("flux")))) <= 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("offload", [BOTH | {"layerOptions": {"dit": {"residentLayers": 1}}}, GATHER_DIT])
async def test_passes_run_separately_if_one_rank_has_no_room_to_share(offload, saved):
    fields = budgeted(64 * MIB, parallel=TOKENS, offload=offload)
    async with pod(saved("flux"), prepare=partial(run_out_on_trial, "guess"), **fields) as running:
        assert difference(await running.draw(GUIDED), plain(load_plain(saved("flux")), GUIDED)) <= 1e-4
        assert running.report.separate_passes == Separate.NO_ROOM


def run_ahead(flag, index):
    """Rank 0 enters a collective that rank 1 does not, and goes on, as a GPU's host would."""
    from diffusion_worker.rank.reporting import StepReporter

    def end(self, _plain=StepReporter.end):
        if index == 0 and flag.exists():
            self._parallel_state.lockstep.count_wait()
        _plain(self)

    StepReporter.end = end


@pytest.mark.exhaustive
async def test_no_output_is_sent_if_the_ranks_collectives_did_not_match(saved, tmp_path):
    async with pod(saved("flux"), prepare=partial(run_ahead, tmp_path / "flag"), parallel=TOKENS) as running:
        (tmp_path / "flag").touch()
        with pytest.raises(RequestError, match="Rank 1 stopped within a step"):
            await running.draw()


def fail_at_the_fifth_call(flag, index):
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock as Block

    calls = []

    def forward(self, *args, _plain=Block.forward, **kwargs):
        if flag.exists() and (calls.append(1) or len(calls) == 5):
            raise torch.OutOfMemoryError("injected")
        return _plain(self, *args, **kwargs)

    Block.forward = forward


@pytest.mark.parametrize("parallel", [TOKENS, TOKENS | TWO], ids=["one rank group", "two"])
@pytest.mark.sample("one rank group")
async def test_a_failure_of_all_and_a_cancellation_leave_the_ranks_in_step(parallel, saved, tmp_path):
    prepare = partial(fail_at_the_fifth_call, flag := tmp_path / "flag")
    async with pod(saved("flux"), prepare=prepare, parallel=parallel, offload=GATHER_BOTH) as running:
        flag.touch()
        with pytest.raises(RequestError) as raised:
            await running.draw()
        assert raised.value.code == "DeviceOutOfMemory"
        flag.unlink()
        cancelled, before = running.draw(LONG), running.steps()
        await running.until(lambda: running.steps() > before + 1)
        cancelled.cancel()
        await check_requests(running, load_plain(saved("flux")), [PICTURE])
