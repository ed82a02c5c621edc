"""Each model that has a context-parallel plan gives its unsplit output, on real processes over Gloo."""

import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from diffusion_api.rank_layout import RankLayout
from diffusion_api.reasons import Failure
from diffusion_api.spec import Accelerator, CacheOptions
from diffusion_worker.acceleration.context_parallel import TokenSplit, check_models
from diffusion_worker.acceleration.step_cache_backends import FirstBlock
from diffusion_worker.compat.context_plans import planned_models
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.platforms.registry import open_platform
from tests.worker import planned_dits
from tests.worker.planned_dits import CASES, Shape
from tests.worker.pod import FORKS, PATIENCE

pytestmark = pytest.mark.slow
SHAPES = {
    "even": Shape(columns=4, text=8, heads=4),
    # On four ranks, the shares of text and image add up to 5, 5, 3 and 3 tokens, and one rank has no head.
    "uneven": Shape(columns=5, text=6, heads=3),
    "odd": Shape(columns=3, text=5, heads=1, rows=3),
    "one token of text": Shape(columns=4, text=1, heads=2),
    "one token of image": Shape(columns=1, text=8, heads=2, rows=1),
}
RUNS = [(case, shape) for case in CASES for shape in SHAPES]
# The last of these has too few frames for the one model, and too few tokens for a reference beside them.
RUNS = [
    run
    for run in RUNS
    if run not in {(case, "one token of image") for case in ("chronoedit", "flux2 klein kv")}
]
CACHED = ["flux", "qwen-image", "wan"]


class Result(NamedTuple):
    error: float  # The largest difference from the unsplit output, relative to that output's spread.
    whole: int  # How many tokens the watched layer gets in an unsplit pass.
    share: int
    size_exchanges: int
    warnings: list[str]


def run(name, shape, ranks):
    model, inputs = planned_dits.built(CASES[name], SHAPES[shape])
    seen = []
    model.get_submodule(CASES[name].watched).register_forward_pre_hook(
        lambda _, x: seen.append(x[0].shape[1])
    )
    expected = [each for each in model(**inputs) if isinstance(each, torch.Tensor)]
    with ExitStack() as undo, mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
        split = TokenSplit({"transformer": model}, ranks, torch.device("cpu"), undo)
        outputs = model(**inputs)
    assert [each.shape for each in outputs[: len(expected)]] == [each.shape for each in expected]
    errors = [
        (ours - theirs).abs().max() / theirs.std() for ours, theirs in zip(outputs, expected, strict=False)
    ]
    return Result(float(torch.stack(errors).max()), seen[0], seen[-1], gathers.call_count, split.warnings)


def skips_of_first_block(name, ranks):
    """Which of some calls skip blocks, and their last output. Only the last rank's tokens ever change."""
    model, inputs = planned_dits.built(CASES[name], SHAPES["uneven"])
    backend, computed, skips = FirstBlock(model, CacheOptions(threshold=0.15)), [], []
    model.get_submodule(CASES[name].watched).register_forward_pre_hook(lambda *_: computed.append(True))
    with ExitStack() as undo:
        TokenSplit({"transformer": model}, ranks, torch.device("cpu"), undo)
        backend.install_over_offload()
        backend.before_call(0, 0)
        for step in range(12):
            inputs["hidden_states"] = latents = inputs["hidden_states"].clone()
            last = latents[:, -2:] if latents.ndim == 3 else latents[:, :, -1, :, -4:]
            last += 0.2 * step * torch.randn(last.shape)
            computed.clear()
            output = model(**inputs)[0]
            skips.append(not computed)
    return skips, output.numpy()


def run_all(rank, size, rendezvous):
    torch.set_num_threads(1)
    platform = open_platform(Accelerator(type="emulated"))
    ranks, results = ParallelState.join(rank, RankLayout(context=size), rendezvous, platform), {}
    for key in RUNS:
        try:
            results[key] = run(*key, ranks)
        except Exception:
            results[key] = traceback.format_exc()
    return results | {name: skips_of_first_block(name, ranks) for name in CACHED}


@cache
def results_on(size):
    """All cases share one set of processes."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, FORKS) as processes:
        running = [processes.submit(run_all, rank, size, f"{folder}/store") for rank in range(size)]
        try:
            return [each.result(PATIENCE) for each in running]
        finally:
            for process in processes._processes.values():
                process.kill()


def results_of(name, shape, size):
    results = [of_rank[name, shape] for of_rank in results_on(size)]
    assert all(isinstance(each, Result) for each in results), results[0]
    return results


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", CASES)
class TestEachModel:
    def test_every_rank_gets_the_unsplit_output(self, name, size):
        for shape in (shape for case, shape in RUNS if case == name):
            assert all(result.error < 1e-4 for result in results_of(name, shape, size)), shape

    def test_each_rank_computes_only_its_share_or_the_client_is_told(self, name, size):
        for shape in ("even", "uneven", "odd"):
            results = results_of(name, shape, size)
            shares, whole = [result.share for result in results], results[0].whole
            if CASES[name].is_split:
                assert (sum(shares), results[0].warnings) == (whole, []), shape
                assert max(shares) - min(shares) <= 1, shape
            else:
                assert (shares, len(results[0].warnings)) == ([whole] * size, 1), shape

    def test_even_shares_need_no_exchange_of_sizes(self, name, size):
        assert [result.size_exchanges for result in results_of(name, "even", size)] == [0] * size
        assert (results_of(name, "odd", 4)[0].size_exchanges > 0) == CASES[name].is_split


def test_a_pass_with_fewer_tokens_than_ranks_runs_whole_and_says_so():
    (warning,) = results_of("wan", "one token of image", 2)[0].warnings
    assert "fewer tokens than there are GPUs" in warning


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("qwen")])
def test_qwen_image_is_split_however_short_its_prompt_is(name):
    results = results_of(name, "one token of text", 4)
    assert [(result.share, result.warnings) for result in results] == [(2, [])] * 4


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", CACHED)
def test_first_block_skips_the_calls_that_one_rank_skips(name, size):
    expected, output = skips_of_first_block(name, ParallelState())
    assert 2 <= sum(expected) <= 10
    for of_rank in results_on(size):
        assert of_rank[name][0] == expected
        assert abs(of_rank[name][1] - output).max() < 1e-4


def test_every_model_with_a_plan_is_among_these():
    with torch.device("meta"):
        common = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1}
        assert {type(case.build(common)).__name__ for case in CASES.values()} == set(planned_models())


def test_helios_is_refused_if_it_amplifies_its_history():
    import diffusers

    with torch.device("meta"):
        model = diffusers.HeliosTransformer3DModel(num_layers=1, is_amplify_history=True)
    with pytest.raises(Failure, match="is_amplify_history"):
        check_models(2, {"transformer": model})
