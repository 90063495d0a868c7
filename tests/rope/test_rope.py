"""The NumPy RoPE against complex arithmetic, and the model's against the NumPy one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ruqlm_base.errors import RuqLMError
from ruqlm_hf import RuqLMConfig, rope
from ruqlm_hf.models.rotary import rotate, rotation

PAIRS, THETAS, POSITIONS = st.integers(1, 32), st.floats(2, 1e6), st.integers(0, 10_000)


def vectors(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_the_frequencies_are_powers_of_theta():
    assert_allclose(rope.frequencies(8), [1, 0.1, 0.01, 0.001], rtol=1e-14)
    assert_allclose(rope.frequencies(4, theta=100), [1, 0.1], rtol=1e-14)


@given(PAIRS, THETAS, POSITIONS)
def test_a_rotation_multiplies_each_pair_by_a_unit_complex_number(pairs, theta, position):
    x = vectors(2 * pairs)
    turned = (x[:pairs] + 1j * x[pairs:]) * np.exp(1j * position / theta ** (np.arange(pairs) / pairs))
    assert_allclose(rope.rotate(x, position, theta), [*turned.real, *turned.imag], atol=1e-9)


@given(PAIRS, THETAS, POSITIONS, POSITIONS, POSITIONS)
def test_a_score_depends_on_the_distance_alone(pairs, theta, m, n, shift):
    query, key = vectors(2, 2 * pairs)
    assert_allclose(rope.score(query, key, m + shift, n + shift, theta), rope.score(query, key, m, n, theta), atol=1e-9)


@pytest.mark.parametrize(("head_dim", "theta"), [(5, 100), (0, 100), (4, 0), (4, -1), (4, np.nan), (4, np.inf)])
def test_what_cannot_rotate_is_refused(head_dim, theta):
    with pytest.raises(RuqLMError, match="must be even" if theta == 100 else "theta must be a positive number"):
        rope.rotate(np.ones(head_dim), 1, theta)


@given(PAIRS, THETAS, st.sampled_from([1, 4]))
def test_the_model_rotates_as_fp64_does_across_its_context(pairs, theta, factor):
    scaling = {"rope_type": "linear", "factor": float(factor)} if factor > 1 else {}
    config = RuqLMConfig(hidden_size=4 * pairs, num_attention_heads=2, rope_theta=theta, rope_parameters=scaling)
    x, positions = vectors(1, 512, 2, 2 * pairs), np.arange(512)
    found = rotate(torch.tensor(x).float(), rotation(config, torch.tensor(positions)[None], torch.float32))
    # In fp32, an angle of up to 512 radians is off by up to 1e-4, and the vectors are up to 5 long.
    assert_allclose(found, rope.rotate(x, positions[:, None] / factor, theta), atol=5e-4)


def test_the_models_attention_is_the_softmax_of_these_scores(tiny_model):
    model = tiny_model("ruqlm", num_key_value_heads=2, rope_theta=50.0, attn_implementation="eager")
    ids, block, places = torch.arange(20, 44)[None], model.model.layers[0], np.arange(24)
    with torch.no_grad():
        x = block.input_layernorm(model.model.embed_tokens(ids))[0]
        q, k = (proj(x).view(24, -1, 8).numpy() for proj in (block.self_attn.q_proj, block.self_attn.k_proj))
        found = model(ids, output_attentions=True).attentions[0][0]
    for head in range(4):
        scores = rope.score(q[:, None, head], k[:, head // 2], places[:, None], places, theta=50)
        weights = np.tril(np.exp(scores / 8**0.5))
        assert_allclose(found[head], weights / weights.sum(-1, keepdims=True), atol=1e-5)
