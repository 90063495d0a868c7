"""Models of Llama's layout, held to stock transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, MistralConfig

from ruqlm_hf import RuqLMError, RuqLMForCausalLM, convert_checkpoint, load_model

SHAPE = dict(
    vocab_size=512,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=32,
    initializer_range=0.3,
)


def stock(config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


@pytest.mark.parametrize(
    "config",
    [
        LlamaConfig(**SHAPE, tie_word_embeddings=True),
        LlamaConfig(**SHAPE, rope_parameters={"rope_type": "yarn", "factor": 2.0, "rope_theta": 300.0}),
        MistralConfig(**SHAPE),
    ],
    ids=["tied", "yarn", "mistral"],
)
def test_the_logits_are_those_of_stock_transformers(saved, tokenizer, tmp_path, config):
    original, ids = stock(config), torch.randint(512, (2, 32))
    convert_checkpoint(saved(original, tokenizer), tmp_path / "out")
    converted = load_model(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "ruqlm"
    torch.testing.assert_close(converted(ids).logits, original(ids).logits, atol=1e-4, rtol=1e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == tokenizer.get_vocab()


def test_a_head_that_differs_survives_a_config_that_says_tied(saved):
    original, ids = stock(LlamaConfig(**SHAPE)), torch.randint(512, (1, 8))
    folder = saved(original)
    edit_config(folder, tie_word_embeddings=True)
    torch.testing.assert_close(load_model(folder)(ids).logits, original(ids).logits, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias, mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"head_dim": 16}, "head_dim=16"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "mistral", "sliding_window": 8}, "sliding_window=8"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "qwen3"}, "qwen3"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_attention_heads": 0}, "config.json"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 10**12}, "GB of memory"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(saved, tmp_path, fields, message):
    folder = saved(stock(LlamaConfig(**SHAPE)))
    edit_config(folder, **fields)
    with pytest.raises(RuqLMError, match=message):
        convert_checkpoint(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_from_the_hub(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    convert_checkpoint(name, tmp_path / "out")
    converted, original = load_model(tmp_path / "out"), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = "In 1969, the first people to walk on the Moon"
    ids = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
    assert isinstance(converted, RuqLMForCausalLM)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(prompt).input_ids == ids[0].tolist()
    expected = original.generate(ids, do_sample=False, max_new_tokens=32)
    assert converted.generate(ids, do_sample=False, max_new_tokens=32).tolist() == expected.tolist()
    torch.testing.assert_close(converted(expected).logits, original(expected).logits, atol=1e-3, rtol=0)
