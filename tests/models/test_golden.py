"""The models compute what the native code computed."""

import pytest
import torch


def relative_error(found, expected):
    return ((found - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("loss_only", [False, True])
def test_logits_loss_and_gradient_match_the_native_code(golden, attention, loss_only):
    model, expected = golden.model, golden.expected
    model.set_attn_implementation(attention)
    out = model(expected["input_ids"], labels=expected["input_ids"], loss_only=loss_only)
    out.loss.backward()
    assert out.logits is None if loss_only else relative_error(out.logits, expected["logits"]) < 1e-5
    assert relative_error(out.loss, expected["loss"]) < 1e-5
    assert relative_error(model.get_input_embeddings().weight.grad, expected["embedding_grad"]) < 1e-5


@pytest.mark.parametrize("use_cache", [True, False])
def test_greedy_tokens_match_the_native_code_past_the_context(golden, use_cache):
    prompt = golden.expected["input_ids"][:, :8]
    options = dict(attention_mask=torch.ones_like(prompt), do_sample=False, eos_token_id=None, use_cache=use_cache)
    assert golden.model.generate(prompt, max_new_tokens=64, **options).tolist() == golden.expected["greedy"].tolist()
