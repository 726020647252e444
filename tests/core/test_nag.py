"""Tests of the NAG forward hook."""

import pytest
import torch
from diffusers.models.attention_processor import Attention

from copyward.core.nag import NAGConfig, NAGHook, list_cross_attention_layers


@pytest.mark.parametrize(("rows", "start_index"), [(slice(None), 0), (slice(-1, None), 2)])
@torch.no_grad()
def test_hook_guides_only_selected_rows(rows, start_index):
    torch.manual_seed(0)
    layer = Attention(query_dim=8, cross_attention_dim=6, heads=2, dim_head=4)
    hidden_states, context, negative_context = map(torch.randn, [(3, 5, 8), (3, 4, 6), (1, 7, 6)])
    stock_output = layer(hidden_states, context)
    expected = NAGConfig.for_attention(2).apply_guidance(
        stock_output, layer(hidden_states, negative_context.repeat(3, 1, 1))
    )
    with NAGHook(negative_context, 2, "encoder_hidden_states", rows).register_on([layer]):
        output = layer(hidden_states, encoder_hidden_states=context)
    assert torch.equal(output[:start_index], stock_output[:start_index])
    torch.testing.assert_close(output[start_index:], expected[start_index:])
    assert torch.equal(layer(hidden_states, encoder_hidden_states=context), stock_output)


def test_only_cross_attention_layers_are_listed():
    block = torch.nn.ModuleDict({"attn1": Attention(8), "attn2": Attention(8)})
    other_block = torch.nn.ModuleDict({"attn2": torch.nn.Identity()})
    assert list_cross_attention_layers(torch.nn.Sequential(block, other_block)) == [block.attn2]
