"""Flex attention that is not compiled gives torch's own result, and never holds all of its scores."""

import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.nn.attention import flex_attention as torch_flex

from diffusion_worker.acceleration import flex_attention

QUERIES, KEYS = 70, 90


def nearby(batch, head, row, column):
    """The last rows are padding, which attends to nothing."""
    return (row < 60) & ((row - column).abs() < 9 + head)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("key_heads", [2, 1])
def test_a_block_mask_is_applied_a_few_rows_at_a_time(key_heads, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(1, QUERIES, 2, 16, generator=generator)
    key, value = torch.randn(2, 1, KEYS, key_heads, 16, generator=generator)
    mask = torch_flex.create_block_mask(nearby, None, 2, QUERIES, KEYS, "cpu")
    options = {"scale": 0.3, "enable_gqa": key_heads == 1}
    transposed = (each.transpose(1, 2) for each in (query, key, value))
    expected = torch_flex.flex_attention(*transposed, block_mask=mask, **options).transpose(1, 2)

    flex_attention.install()
    monkeypatch.setattr(flex_attention, "_MASK_ELEMENTS", 2 * 16 * KEYS)
    with torch.profiler.profile(record_shapes=True) as profile:
        made = dispatch_attention_fn(query, key, value, mask, backend="flex", **options)

    torch.testing.assert_close(made, expected)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [1, 2, 16, KEYS] in shapes
    assert not any(shape[-2:] == [QUERIES, KEYS] for shape in shapes)


def test_a_compiled_block_keeps_flex_attention():
    mask = torch_flex.create_block_mask(nearby, None, 2, QUERIES, QUERIES, "cpu")
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    flex_attention.install()
    block = torch.compile(
        lambda x: dispatch_attention_fn(x, x, x, mask, backend="flex"), backend=record, fullgraph=True
    )
    block(torch.ones(1, QUERIES, 2, 16))
    assert "higher_order.flex_attention" in graphs[0]
