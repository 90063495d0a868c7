"""RuqLM against stock Llama, and NanoSLM against stock GPT-2, on random shapes."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    {
        "rope_type": "llama3",
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 2.0,
        "original_max_position_embeddings": 16,
    },
]
SHAPES = st.fixed_dictionaries(
    dict(vocab_size=st.integers(5, 70), num_hidden_layers=st.integers(1, 3), intermediate_size=st.integers(3, 50))
)


def assert_same_outputs(ours, stock):
    ids = torch.randint(ours.config.vocab_size, (2, 32))
    found, expected = ours(ids, labels=ids), stock.eval()(ids, labels=ids)
    assert_close(found.logits, expected.logits, atol=1e-5 * expected.logits.abs().max().item(), rtol=0)
    assert_close(found.loss.float(), expected.loss.float(), atol=0, rtol=1e-5)


@given(SHAPES, st.integers(1, 3), st.integers(1, 3), st.integers(2, 8), st.booleans(), st.sampled_from([50.0, 1e4]))
def test_ruqlm_equals_llama_under_every_rope_scaling(tiny_model, shape, kv_heads, groups, pairs, tied, theta):
    shape |= dict(num_key_value_heads=kv_heads, num_attention_heads=kv_heads * groups, tie_word_embeddings=tied)
    shape |= dict(hidden_size=kv_heads * groups * pairs * 2, rms_norm_eps=1e-4, max_position_embeddings=32)
    for scaling in SCALINGS:
        ours = tiny_model("ruqlm", **shape, rope_parameters=scaling | {"rope_theta": theta})
        stock = LlamaForCausalLM(LlamaConfig(**shape, rope_parameters=scaling | {"rope_theta": theta}))
        stock.load_state_dict(ours.state_dict())
        assert_same_outputs(ours, stock)


@given(SHAPES, st.integers(1, 4), st.integers(3, 9))
def test_nanoslm_equals_gpt2(tiny_model, shape, heads, head_dim):
    ours = tiny_model("nanoslm", **shape, num_attention_heads=heads, hidden_size=heads * head_dim)
    sizes = dict(n_embd=heads * head_dim, n_head=heads, n_layer=shape["num_hidden_layers"], n_positions=32)
    config = GPT2Config(vocab_size=shape["vocab_size"], **sizes)
    config.update(dict(n_inner=shape["intermediate_size"], activation_function="gelu"))
    stock = GPT2LMHeadModel(config)
    body = stock.transformer
    body.wte.weight.data, body.wpe.weight.data = ours.model.embed_tokens.weight, ours.model.embed_positions.weight
    body.ln_f = ours.model.norm
    for block, layer in zip(body.h, ours.model.layers, strict=True):
        attention = layer.self_attn
        block.ln_1, block.ln_2 = layer.input_layernorm, layer.post_attention_layernorm
        block.attn.c_attn.weight.data = torch.cat([getattr(attention, f"{x}_proj").weight for x in "qkv"]).T
        block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj = attention.o_proj, layer.mlp.up_proj, layer.mlp.down_proj
    assert_same_outputs(ours.double(), stock.double())
