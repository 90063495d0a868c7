"""What the kernel cannot do exactly goes to the stock loop, and what it must not read never reaches it."""

import pytest
import torch
from torch import nn

from ruqlm_hf import RuqLMError, RuqLMForCausalLM


def mlp(model):
    return model.model.layers[0].mlp


def subclass(model):
    class Doubled(RuqLMForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            return super().forward(input_ids // 2, attention_mask, **kwargs)

    model.__class__ = Doubled


def adapter(model):
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(target_modules=["up_proj"], init_lora_weights=False), model)


CHANGES = {
    "hook": lambda model: mlp(model).register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda model: model.register_forward_pre_hook(lambda module, inputs: None),
    "patched forward": lambda model: setattr(mlp(model), "forward", torch.tanh),
    "replaced module": lambda model: setattr(model.model, "norm", nn.Identity()),
    "bias": lambda model: setattr(model.lm_head, "bias", nn.Parameter(torch.randn(96))),
    "other head": lambda model: setattr(model, "lm_head", nn.Linear(32, 50, bias=False)),
    "parametrised": lambda model: nn.utils.parametrizations.weight_norm(mlp(model).up_proj),
    "pruned": lambda model: model.model.layers.pop(1),
    "bf16": lambda model: model.to(torch.bfloat16),
    "subclass": subclass,
    "adapter": adapter,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_takes_the_stock_loop(model, declined, ids, change):
    CHANGES[change](model)
    assert torch.equal(declined(model, ids(1, 4), max_new_tokens=1)[:, -1], model(ids(1, 4)).logits[:, -1].argmax(-1))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"attention_mask": torch.tensor([[1, 0, 1, 1]])},
        {"attention_mask": torch.tensor([[1, 1, 1, 0]])},
        {"attention_mask": torch.tensor([[0, 0, 0, 0]])},
        {"position_ids": torch.tensor([[0, 1, 0, 1]])},
        {"use_cache": False},
    ],
    ids=str,
)
def test_other_requests_take_the_stock_loop_and_refuse_int8(model, declined, ids, options):
    declined(model, ids(1, 4), max_new_tokens=2, **options)
    with pytest.raises(ValueError, match="int8"):
        declined(model, ids(1, 4), max_new_tokens=2, int8=True, **options)


def test_new_tokens_given_alone_are_not_taken_for_the_cached_ones(model, declined, ids):
    options = {"attention_mask": torch.ones(1, 6), "position_ids": torch.arange(4)[None], "max_new_tokens": 1}
    output = declined(model, ids(1, 6)[:, 2:], cache=model(ids(1, 2)).cache, **options)
    assert output[0, -1] == model(ids(1, 6)[:, 2:]).logits[0, -1].argmax()  # position 0 opens a document


def test_autocast_and_global_hooks_take_the_stock_loop(model, declined, ids):
    with torch.autocast("cpu"):
        declined(model, ids(1, 4), max_new_tokens=1)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        declined(model, ids(1, 4), max_new_tokens=1)


def test_the_switch_is_named_when_it_stops_int8(model, stock, ids):
    with pytest.raises(RuqLMError, match="RUQLM_KERNEL"):
        stock(model, ids(1, 4), max_new_tokens=1, int8=True)


def test_the_hooks_that_transformers_leaves_behind_do_not_count(model, kernel, ids):
    logits = model(ids(1, 4), output_hidden_states=True).logits
    model.activation_checkpointing_enable()
    assert model.model.layers[0]._forward_hooks and model.model.embed_tokens._forward_hooks
    assert kernel(model, ids(1, 4), max_new_tokens=1)[0, -1] == logits[0, -1].argmax()


def test_a_resized_vocabulary_stays_on_the_kernel(model, kernel, stock, ids):
    model.resize_token_embeddings(131, mean_resizing=False)
    prompt = ids(1, 9, vocab=131)
    assert torch.equal(kernel(model, prompt, max_new_tokens=9), stock(model, prompt, max_new_tokens=9))


@pytest.mark.parametrize("token", [-1, 96, 2**40])
def test_an_id_outside_the_vocabulary_is_an_error(model, token):
    with pytest.raises(IndexError):
        model.generate(torch.tensor([[5, token]]), max_new_tokens=2)


def test_a_processor_cannot_slip_an_id_past_the_check(model, kernel, stock, ids):
    def overwrite(written, scores):
        written[:] = 2**40
        return scores

    output = kernel(model, ids(1, 4), max_new_tokens=40, logits_processor=[overwrite])
    assert torch.equal(output, stock(model, ids(1, 4), max_new_tokens=40))


def test_an_end_or_pad_id_outside_the_vocabulary_is_never_an_index(model, kernel, declined, ids):
    assert kernel(model, ids(2, 4), min_new_tokens=3, max_new_tokens=3, eos_token_id=2**40).shape == (2, 7)
    assert declined(model, ids(2, 4), max_new_tokens=1, eos_token_id=2, pad_token_id=2**40).shape == (2, 5)
