"""AllGather's three stages are ordered under CUDA's rules, whatever this rank and another ask for."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from diffusion_api.rank_layout import RankLayout
from diffusion_api.reasons import Failure, Reason
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.offload.backends import allgather
from diffusion_worker.offload.backends.gather_schedule import is_subsequence, schedule
from diffusion_worker.offload.manager import OffloadManager
from diffusion_worker.weights.host.pinning import Pinner
from tests.worker import nets
from tests.worker.checked import Checked, Operators, span
from tests.worker.offload.mutation import mutants, mutate

SEEDS = range(12)


class Pair(ParallelState):
    """This is one of two rank groups. The other asks for passes at random, and always has its share."""

    def __init__(self, platform, seed):
        super().__init__(RankLayout(data=2), seed % 2)
        self.platform, self.rng = platform, random.Random(seed)

    def all_gather_object(self, value):
        return [value] * 2

    def all_gather_ints(self, numbers):
        owners, wanted = self.owners, self.rng.choice([None, *self.owners[:1], *self.owners[-1:]])
        need = [block for block, owner in enumerate(owners) if owner == wanted and not numbers[0]]
        theirs = [numbers[0], len(need), *need]
        return [numbers, theirs] if self.rank == 0 else [theirs, numbers]

    def all_gather_shards(self, whole):
        stream, share = self.platform.running, len(whole) // 2
        ours, theirs = (whole[n * share : (n + 1) * share] for n in (self.rank, 1 - self.rank))
        values = torch.zeros_like(whole)
        self.flat_buffer.fill(values)
        stream.copy(theirs, values.chunk(2)[1 - self.rank])
        with self.platform.lock:
            self.platform.access(stream, stream.clock, span(ours), write=False)


def prove(seed, early, monkeypatch):
    platform = Checked(early)
    parallel_state, gather = Pair(platform, seed), allgather.AllGatherBackend.gather

    def noting(self, block, slot):
        parallel_state.flat_buffer = self._blocks[block].params.flat_buffer
        gather(self, block, slot)

    def gathering(models, placements, *args, **kwargs):
        placements[:] = [  # In place, since `play` finalizes with this list.
            replace(p, mode="gathered", resident=frozenset()) if n != 1 else p
            for n, p in enumerate(placements)
        ]
        parallel_state.owners = [p.name for p in placements if p.mode == "gathered" for _ in p.blocks]
        return OffloadManager(models, placements, *args, **kwargs, parallel_state=parallel_state)

    with monkeypatch.context() as patch, Operators(platform):
        patch.setattr(allgather.AllGatherBackend, "gather", noting)
        patch.setattr(Pinner, "_share", lambda *_: None)
        patch.setattr(nets, "OffloadManager", gathering)
        nets.play(nets.scenario(seed), platform)
    gc.collect(1)
    assert platform.races == []


@pytest.mark.slow
@pytest.mark.parametrize("early", [True, False], ids=["early", "late"])
def test_generated_call_sequences(early, monkeypatch):
    for seed in SEEDS:
        prove(seed, early, monkeypatch)


def test_a_failure_while_gathering_keeps_its_reason(monkeypatch):
    def truncated(*_):
        raise Failure(Reason.CHECKPOINT_CHANGED, "It was truncated.")

    monkeypatch.setattr(Pair, "all_gather_shards", truncated)
    monkeypatch.setattr(Pair, "on_failure", lambda *_: None, raising=False)
    with pytest.raises(Failure, match=r"^CheckpointChanged"):
        prove(0, True, monkeypatch)


EXPECTED_WAITS = [
    "__init__: context.undo.callback(self._stream.synchronize)",
    "__init__: self._compute.record(slot.events.free)",
    "gather: self._copier.receive(target.events)",
    "gather: self._stream.record(target.gathered)",
    "gather: self._copier.release(target.events)",
    "run: self._compute.wait(target.gathered)",
    "run: self._compute.record(target.events.free)",
]


def test_the_search_finds_exactly_the_known_waits():
    assert [mutant.id for mutant in mutants([allgather])] == EXPECTED_WAITS


@pytest.mark.slow
@pytest.mark.parametrize(("module", "owner", "method", "code"), list(mutants([allgather])))
def test_without_any_one_wait_the_proof_fails(module, owner, method, code, monkeypatch):
    mutate(monkeypatch, module, owner, method, code)
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            prove(seed, False, monkeypatch)


OWNERS = "aaabbb"


@pytest.mark.parametrize(
    ("needs", "blocks", "served"),
    [
        ([(), ()], [], [False, False]),
        ([(0, 1, 2), ()], [0, 1, 2], [True, False]),
        ([(0, 2), (0, 1, 2)], [0, 1, 2], [True, True]),
        ([(0, 1, 2), (3, 4)], [0, 3, 1, 4, 2], [True, True]),
        ([(0, 1), (1, 0)], [0, 1], [True, False]),
    ],
)
def test_the_schedule(needs, blocks, served):
    assert schedule(needs, OWNERS, 0) == (blocks, served)


def test_every_need_is_served_within_as_many_rounds_as_there_are_rank_groups():
    for seed in range(300):
        rng = random.Random(seed)
        needs = [tuple(rng.sample(rng.choice([[0, 1, 2], [3, 4, 5]]), rng.randint(0, 3))) for _ in range(4)]
        rounds = [schedule(needs, OWNERS, turn) for turn in range(4)]
        for rank, need in enumerate(needs):
            assert any(served[rank] for _, served in rounds) == bool(need)
            assert all(is_subsequence(need, blocks) for blocks, served in rounds if served[rank])
        assert all(len(set(blocks)) == len(blocks) for blocks, _ in rounds)
