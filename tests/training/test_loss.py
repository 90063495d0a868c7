"""The fused loss and the blockwise attention equal the plain ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ruqlm_hf.training.attention import _BlockAttention, _plan, blockwise


def loss_and_gradients(model, **inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    (3 * loss).backward()
    return loss.detach(), {name: w.grad.clone() for name, w in model.named_parameters() if w.requires_grad}


def assert_same(found, expected, tolerance=1e-5):
    assert_close(found[0], expected[0], rtol=tolerance, atol=0)
    for name, grad in expected[1].items():
        assert_close(found[1][name], grad, rtol=0, atol=tolerance * grad.abs().max().item(), msg=name)


def batch(rows=24, length=32):
    ids = torch.randint(96, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


@pytest.mark.parametrize("head", ["tied", "untied", "frozen", "lora", "saved", "hooked"])
@pytest.mark.parametrize("count", [None, 1234])
def test_the_fused_loss_has_the_plain_value_and_gradients(arch, tiny_model, head, count):
    model = tiny_model(arch, tie_word_embeddings=head == "tied")
    if head == "frozen":
        model.lm_head.requires_grad_(False)
    elif head == "lora":
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    elif head == "saved":
        model = get_peft_model(model, LoraConfig(modules_to_save=["lm_head"], init_lora_weights=False))
    elif head == "hooked":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * 0.5)
    inputs = batch() | {"num_items_in_batch": count}
    assert_same(loss_and_gradients(model, **inputs, loss_only=True), loss_and_gradients(model, **inputs))


def test_the_fused_loss_is_right_where_probabilities_underflow(tiny_model):
    model = tiny_model("ruqlm", tie_word_embeddings=False)
    model.lm_head.weight.data *= 40
    expected = loss_and_gradients(model, **batch())
    assert expected[0] > 104  # e^-104 is 0 in fp32
    assert_same(loss_and_gradients(model, **batch(), loss_only=True), expected)


def test_in_bf16_the_fused_loss_is_as_near_to_fp32_as_the_plain_one(tiny_model):
    model, inputs = tiny_model("ruqlm"), batch(4)
    exact = loss_and_gradients(model, **inputs)
    with torch.autocast("cpu", torch.bfloat16):
        plain, fused = (loss_and_gradients(model, **inputs, loss_only=flag) for flag in (False, True))
    assert_close(fused[0], plain[0], rtol=1e-3, atol=0)
    for name, grad in exact[1].items():
        assert (fused[1][name] - grad).norm() < 1.5 * (plain[1][name] - grad).norm(), name


def test_the_fused_loss_never_holds_all_the_logits(tiny_model):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, inputs = tiny_model("ruqlm", vocab_size=1000), batch(128)
    with Largest() as largest:
        model(**inputs, loss_only=True).loss.backward()
    assert largest.size <= 128 * 32 * 1000 / 8


@given(
    arch=st.sampled_from(["ruqlm", "nanoslm"]),
    length=st.sampled_from([128, 129, 300, 384]),
    starts=st.lists(st.sets(st.integers(1, 383), max_size=3), min_size=1, max_size=3),
    packed=st.booleans(),
)
def test_blockwise_attention_equals_the_stock_one(tiny_model, arch, length, starts, packed):
    model = tiny_model(arch, max_position_embeddings=384, **{"num_key_value_heads": 2} if arch == "ruqlm" else {})
    model, inputs = model.double(), batch(len(starts), length)  # so that rounding can neither hide nor fake a fault
    if packed:
        positions = [[i - max(s for s in {0, *row} if s <= i) for i in range(length)] for row in starts]
        inputs["position_ids"] = torch.tensor(positions)
    expected = loss_and_gradients(model, **inputs)
    with blockwise(model) as keywords:
        assert_same(loss_and_gradients(model, **inputs, loss_only=True, **keywords), expected, tolerance=1e-10)
    assert model.config._attn_implementation == "sdpa"


def test_blockwise_dropout_keeps_the_mean_and_has_the_right_gradient():
    blocks = list(_plan(torch.arange(130)[None], torch.float64))
    q, k, v = (torch.randn(1, 1, 130, 2, dtype=torch.float64, requires_grad=True) for _ in "qkv")

    def attend(*inputs):
        torch.manual_seed(0)
        return _BlockAttention.apply(*inputs, blocks, 0.7, 0.3)

    assert torch.autograd.gradcheck(attend, (q, k, v), fast_mode=True)
    kept = attend(q, k, torch.ones_like(v))
    assert kept.mean().item() == pytest.approx(1, abs=0.03) and kept.std() > 0.05
