"""The kernel's forward pass, held to the torch layers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ruqlm_hf
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.data.tokenizer import load_tokenizer

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@st.composite
def shapes(draw):
    arch, heads = draw(st.sampled_from(["ruqlm", "nanoslm"])), draw(st.sampled_from([1, 2, 3, 6]))
    head_dim = draw(st.sampled_from([2, 6, 16, 22, 34, 64, 70, 98])) + (arch == "nanoslm") * draw(st.integers(0, 1))
    groups = [count for count in (1, 2, 3, 6) if heads % count == 0] if arch == "ruqlm" else [heads]
    return dict(
        arch=arch,
        hidden_size=heads * head_dim,
        num_attention_heads=heads,
        num_key_value_heads=draw(st.sampled_from(groups)),
        num_hidden_layers=draw(st.integers(1, 3)),
        intermediate_size=draw(st.integers(1, 150)),
        vocab_size=draw(st.integers(5, 300)),
        max_position_embeddings=draw(st.integers(1, 70)),
        tie_word_embeddings=draw(st.booleans()),
    )


def on_the_int8_grid(model):
    """A copy whose matrices int8 holds exactly, so that only the rounding of activations is left."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            step = module.weight.data.abs().amax(1, keepdim=True) / 127
            module.weight.data = (module.weight.data / step).round() * step
    return model


@settings(max_examples=40)
@given(shapes(), st.lists(st.integers(1, 75), min_size=1, max_size=7), st.integers(1, 3))
def test_logits_and_greedy_text_match_on_random_shapes(tiny_model, kernel, stock, ids, threads, shape, lengths, count):
    model, prompt = tiny_model(**shape), ids(len(lengths), max(lengths), vocab=shape["vocab_size"])
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    options = {"attention_mask": mask.long(), "max_new_tokens": 3}
    expected = stock(model, prompt, **options, **LOGITS)
    with threads(count):
        output = kernel(model, prompt, **options, **LOGITS)
        assert torch.equal(kernel(model, prompt, **options), expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-4, rtol=0)


@settings(max_examples=15)
@given(shapes(), st.integers(1, 7))
def test_int8_computes_with_each_row_rounded_to_255_levels(tiny_model, kernel, ids, shape, batch):
    model = tiny_model(**shape | {"tie_word_embeddings": False})
    prompt = ids(batch, min(9, shape["max_position_embeddings"]), vocab=shape["vocab_size"])
    logits = kernel(model, prompt, max_new_tokens=1, int8=True, **LOGITS).logits[0]
    torch.testing.assert_close(logits, on_the_int8_grid(model)(prompt).logits[:, -1], atol=5e-3, rtol=0)


def test_int8_sums_do_not_overflow_on_a_wide_layer_of_equal_values(tiny_model, kernel, ids):
    model = tiny_model("nanoslm", intermediate_size=4096, num_hidden_layers=1, tie_word_embeddings=False)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data[:] = 0
    mlp.up_proj.weight.data[:, 0], model.model.layers[0].post_attention_layernorm.bias.data[0] = 1, 5
    mlp.down_proj.weight.data[:] = torch.linspace(-1e-3, 1e-3, 32)[:, None]
    logits = kernel(model, ids(1, 4), max_new_tokens=1, int8=True, **LOGITS).logits[0]
    torch.testing.assert_close(logits, on_the_int8_grid(model)(ids(1, 4)).logits[:, -1], atol=5e-3, rtol=0)


def test_int8_keeps_a_trained_models_perplexity(trained, kernel):
    model, tokenizer = ruqlm_hf.load_model(trained), load_tokenizer(trained)
    stream = [token for story in sample_stories(60, seed=99) for token in tokenizer.encode(story)]
    rows = torch.tensor(stream[: 32 * 100]).view(32, 100)

    def follow(written, scores):
        return F.one_hot(rows[:, written.shape[1]], scores.shape[1]).float()

    output = kernel(model, rows[:, :1], max_new_tokens=99, logits_processor=[follow], int8=True, **LOGITS)
    rounded, exact = torch.stack(output.logits, 2), model(rows).logits[:, :-1].mT
    assert not torch.allclose(rounded, exact, atol=1e-4)
    assert abs((F.cross_entropy(rounded, rows[:, 1:]) - F.cross_entropy(exact, rows[:, 1:])).exp() - 1) < 0.005


@pytest.mark.parametrize("scaling", [{"rope_type": "linear"}, {"rope_type": "yarn"}, {"rope_theta": 50.0}])
def test_rope_settings_reach_the_kernel(tiny_model, kernel, ids, scaling):
    factor = {"factor": 4.0} if "rope_type" in scaling else {}
    model = tiny_model("ruqlm", rope_parameters={"rope_theta": 1e4} | scaling | factor)
    logits = kernel(model, ids(1, 20), max_new_tokens=1, **LOGITS).logits[0]
    torch.testing.assert_close(logits, model(ids(1, 20)).logits[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("int8", [False, True])
def test_every_change_to_the_weights_is_seen(tiny_model, kernel, ids, int8):
    def text(model):
        return kernel(model, ids(1, 4), max_new_tokens=12, int8=int8).tolist()

    model, *others = (tiny_model("ruqlm", seed=seed, tie_word_embeddings=False) for seed in range(4))
    changes = [
        lambda weight, new: weight.data.copy_(new),
        lambda weight, new: setattr(weight, "data", new.t().contiguous().t()),
        lambda weight, new: weight.detach().numpy().__setitem__(..., new.numpy()),
    ]
    for change, other in zip(changes, others, strict=True):
        before = text(model)
        for weight, new in zip(model.parameters(), other.parameters(), strict=True):
            change(weight, new.detach().clone())
        assert text(model) == text(other) != before


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_gets_the_same_bits_whatever_the_batch_and_the_threads(tiny_model, kernel, ids, threads, int8):
    model = tiny_model("ruqlm", hidden_size=256, intermediate_size=700, vocab_size=4000, max_position_embeddings=200)

    def logits(rows, count):
        with threads(count):
            output = kernel(model, ids(7, 150)[:rows], max_new_tokens=3, int8=int8, **LOGITS)
        return torch.stack(output.logits)[:, 0]

    alone = logits(1, 1)
    assert all(torch.equal(alone, logits(rows, count)) for rows, count in [(1, 2), (2, 3), (7, 2), (7, 5)])


def test_memory_grows_with_the_text_and_not_with_its_limit(tiny_model, kernel, stock, ids, monkeypatch):
    monkeypatch.setattr("ruqlm_hf.decoding.session._FIRST_COLUMNS", 9)
    model = tiny_model("ruqlm", max_position_embeddings=10**9, tie_word_embeddings=False)

    def long_enough(written, scores):
        return torch.full((2,), written.shape[1] == 80)

    expected = stock(model, ids(2, 3), max_length=80)
    assert torch.equal(kernel(model, ids(2, 3), max_new_tokens=10**12, stopping_criteria=[long_enough]), expected)
    assert torch.equal(kernel(model, ids(2, 3), max_length=80), expected)


@pytest.mark.parametrize("limit", [np.int64(14), torch.tensor(14), 14.0, 13.5], ids=repr)
def test_a_length_may_be_any_kind_of_number(model, kernel, stock, ids, limit):
    assert torch.equal(kernel(model, ids(1, 4), max_length=limit), stock(model, ids(1, 4), max_length=limit))


def test_int8_takes_a_half_precision_model(model, kernel, ids):
    half = model.to(torch.bfloat16)
    expected = kernel(copy.deepcopy(half).float(), ids(1, 4), max_new_tokens=9, int8=True)
    assert torch.equal(kernel(half, ids(1, 4), max_new_tokens=9, int8=True), expected)
