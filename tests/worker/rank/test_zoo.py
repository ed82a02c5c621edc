"""Every family under every strategy gives plain diffusers' picture, with its weights really moving."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from diffusion_worker.offload.block_discovery import find_blocks
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.weights.component import role_of
from tests import zoo
from tests.worker.harness import (
    TOLERANCE,
    arguments_of,
    difference,
    generate,
    load_plain,
    plain,
    spec_for,
    started,
)
from tests.worker.strategies import STRATEGIES

pytestmark = pytest.mark.slow
TABLE = Path(__file__).parents[3] / "docs/models.md"


def check_strategy(folder, arguments, expected, accelerator, strategy):
    fields, backend, roles = STRATEGIES[strategy]
    with started(folder, accelerator, **fields) as rank_worker:
        warm = rank_worker.report()
        assert difference(generate(rank_worker, arguments), expected) <= TOLERANCE, strategy
        report = rank_worker.report()
    assert (report.backend, report.fallback_reasons) == (backend, []), strategy
    for before, part in zip(warm.components, report.components, strict=True):
        if part.role not in roles:
            assert (part.placement, part.device_bytes) == ("device", part.weight_bytes), (strategy, part)
            continue
        moving = part.weight_bytes - part.non_block_bytes - part.resident_bytes
        assert part.backing == "checkpoint_mmap", (strategy, part)
        assert (
            part.pinned_bytes == 0
            if "unpinned" in strategy or "distributed" in strategy
            else part.pinned_bytes >= moving
        )
        if backend == "model_level":
            assert part.streamed_bytes - before.streamed_bytes >= moving > 0, (strategy, part)
            continue
        assert part.streamed_bytes > before.streamed_bytes or part.blocks - part.resident_blocks <= 3, (
            strategy,
            part,
        )
        assert part.device_bytes <= part.non_block_bytes + part.resident_bytes + report.ring_bytes
        fits_the_ring = moving <= report.ring_bytes if part.role == "dit" else part.blocks <= 3
        assert part.device_bytes < part.weight_bytes or fits_the_ring, (strategy, part)
        assert part.resident_blocks == (strategy == "resident" and part.role == "dit")
    return report


def strategies_for(family):
    return [name for name in STRATEGIES if (family, name) != ("dit", "encoders alone")]


@pytest.fixture(scope="module")
def check_family(saved, accelerator):
    @cache
    def expected(family):
        device = open_platform(spec_for(saved(family), accelerator).accelerator).device
        return plain(load_plain(saved(family), device), arguments_of(family))

    return lambda family, strategy: check_strategy(
        saved(family), arguments_of(family), expected(family), accelerator, strategy
    )


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_streamed_family_gives_the_plain_picture(family, check_family, request):
    report = check_family(family, "layer")

    streamed = [f"`{part.name}` {part.blocks}" for part in report.components if part.blocks]
    title = zoo.FAMILIES[family].title
    row = f"| {title} | `{report.pipeline}` | {', '.join(streamed)} | {len(strategies_for(family))} |"
    if request.config.getoption("--write-model-table"):
        # The page's later tables have rows with the same titles.
        table, end, rest = TABLE.read_text().partition("\n\n<!-- end of table")
        table, found = re.subn(f"(?m)^\\| {re.escape(title)} \\|.*$", row, table)
        TABLE.write_text((table if found else f"{table}\n{row}") + end + rest)
    assert row in TABLE.read_text().splitlines(), "docs/models.md is stale: run `make generate`"


def test_make_test_streams_every_family(request):
    name = test_a_streamed_family_gives_the_plain_picture.__name__
    cases = [case for case in request.node.parent.collect() if case.originalname == name]
    left_out = {"sample", "exhaustive", "skip", "skipif", "xfail"}
    kept = [case for case in cases if left_out.isdisjoint(mark.name for mark in case.iter_markers())]
    assert [case.callspec.params["family"] for case in kept] == list(zoo.FAMILIES)


@pytest.mark.parametrize("family", zoo.FAMILIES)
@pytest.mark.sample("flux", "sdxl", "dit", "wan21")
def test_every_other_strategy_gives_the_plain_picture(family, check_family):
    for strategy in strategies_for(family):
        if strategy != "layer":
            check_family(family, strategy)


@pytest.mark.parametrize("family", zoo.FAMILIES)
@pytest.mark.sample("flux", "sdxl", "dit")
def test_the_picture_depends_on_every_block_of_a_dit_and_on_each_encoder(family, saved):
    """Otherwise a wrong weight could pass the tests above."""
    pipeline, arguments = load_plain(saved(family)), arguments_of(family)
    expected = plain(pipeline, arguments)
    for name, model in zoo.models_of(pipeline).items():
        role = role_of(name, type(model).__name__)
        blocks = [path for path in find_blocks(model) if not re.search("vis(ual|ion_tower)", path)]
        # Some pipelines read an encoder's inner layer, and so ignore its last ones.
        for path in blocks if role == "dit" else blocks[:1] if role == "text_encoder" else ():
            block = model.get_submodule(path)
            weights = {key: value.clone() for key, value in block.state_dict().items()}
            block.load_state_dict({key: torch.zeros_like(value) for key, value in weights.items()})
            assert not difference(plain(pipeline, arguments), expected) <= 3 * TOLERANCE, (name, path)
            block.load_state_dict(weights)


@pytest.mark.download
def test_the_real_t5_streams_from_its_own_checkpoint(tmp_path):
    from huggingface_hub import hf_hub_download

    repo = "google-t5/t5-small"
    encoder, tokenizer = (
        transformers.T5EncoderModel.from_pretrained(repo),
        transformers.AutoTokenizer.from_pretrained(repo),
    )
    zoo.make(lambda: zoo.flux(encoder, tokenizer), keep=["text_encoder_2"]).save_pretrained(tmp_path)
    # The published file has the decoder too, and one entry for the tied embedding.
    (tmp_path / "text_encoder_2/model.safetensors").unlink()
    (tmp_path / "text_encoder_2/model.safetensors").symlink_to(hf_hub_download(repo, "model.safetensors"))
    expected = plain(load_plain(tmp_path))
    for strategy in ("layer", "layer unpinned", "module"):
        report = check_strategy(tmp_path, zoo.PICTURE, expected, "emulated", strategy)
        assert {part.name: part.blocks for part in report.components}["text_encoder_2"] == 6
