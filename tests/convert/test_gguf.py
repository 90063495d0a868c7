"""The GGUF export: its contents, and what llama.cpp makes of it."""

import copy
import random

import gguf
import numpy as np
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ruqlm_hf import RuqLMError, RuqLMForCausalLM, export_model
from ruqlm_hf.data.stories import sample_stories

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


@pytest.fixture
def llama_cpp(program, server):
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-np", "1", "--no-webui", "--jinja")
    return lambda file: server(program("llama-server"), "-m", file, *exact)


def log_probabilities(ask, model, ids):
    """llama.cpp's and ours, for its ten likeliest next tokens."""
    top = ask("/completion", prompt=ids, n_predict=1, temperature=0, n_probs=10)["completion_probabilities"][0]
    ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).detach()
    return torch.tensor([x["logprob"] for x in top["top_logprobs"]]), ours[[x["id"] for x in top["top_logprobs"]]]


@pytest.mark.parametrize(
    ("options", "kind", "tolerance"),
    [
        ({}, "F32", 0),
        ({"dtype": "f16"}, "F16", 1e-3),
        ({"dtype": "bf16"}, "BF16", 8e-3),
        ({"int8": True}, "Q8_0", 8e-3),
    ],
)
def test_each_precision_holds_the_weights(tiny_model, tokenizer, tmp_path, options, kind, tolerance):
    model = tiny_model("ruqlm", vocab_size=520, num_key_value_heads=2)
    reader = gguf.GGUFReader(export_model(model, "gguf", tmp_path / "m.gguf", tokenizer=tokenizer, **options))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    keys = tensors["blk.1.attn_k.weight"]
    assert (keys.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (kind, "F32")
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == kind.replace("Q8_0", "F16")  # rows of 48
    rows = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    expected = model.model.layers[1].self_attn.k_proj.weight.detach()[rows]
    np.testing.assert_allclose(gguf.dequantize(keys.data, keys.tensor_type), expected, atol=tolerance, rtol=0)
    assert len(reader.get_field("tokenizer.ggml.tokens").contents()) == 520
    assert reader.get_field("tokenizer.chat_template").contents() == tokenizer.chat_template


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", normalizers.NFC(), r"normaliser \(NFC\)"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("pre_tokenizer", pre_tokenizers.Metaspace(), "Metaspace"),
        ("pre_tokenizer", split_by(r"\w+"), "its own way"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(tiny_model, tokenizer, tmp_path, part, value, message):
    changed = copy.deepcopy(tokenizer)
    setattr(changed.backend_tokenizer, part, value)
    with pytest.raises(RuqLMError, match=message):
        export_model(tiny_model("ruqlm", vocab_size=512), "gguf", tmp_path / "m.gguf", tokenizer=changed)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("splitter", ["ours", "gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_llama_cpp_gives_the_same_token_ids(llama_cpp, tiny_model, wide_tokenizer, texts, tmp_path, splitter):
    tokenizer = wide_tokenizer
    if splitter != "ours":
        backend = Tokenizer(models.BPE(ignore_merges=splitter == "llama-bpe"))
        backend.decoder = decoders.ByteLevel()
        backend.pre_tokenizer = {
            "gpt-2": GPT2,
            "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2]),
            "qwen2": split_by(QWEN2),
            "llama-bpe": split_by(LLAMA3),
        }[splitter]
        alphabet = [byte for byte in BYTES.alphabet() if byte != "Ą"]  # SmolLM2 has no token for byte 4
        trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(texts * 3, trainer)
        backend.add_tokens([AddedToken("قديم الزمان")])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    export_model(tiny_model("ruqlm", vocab_size=1100), "gguf", tmp_path / "m.gguf", tokenizer=tokenizer)
    rng, whole = random.Random(0), " ".join(texts) + "\x04"
    shuffled = [
        "".join(whole[at : at + rng.randint(1, 9)] for at in rng.choices(range(len(whole)), k=20)) for _ in range(200)
    ]
    with llama_cpp(tmp_path / "m.gguf") as ask:
        for text in [*texts, *sample_stories(5, seed=1), *shuffled, f"a{tokenizer.eos_token}b"]:
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids, text


@pytest.mark.slow
def test_llama_cpp_writes_the_same_greedy_text(llama_cpp, storyteller, wide_tokenizer, tmp_path, arch):
    model, prompt = storyteller(arch), "كان هناك أرنب"
    ids = wide_tokenizer(prompt).input_ids
    written = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=40)[0, len(ids) :]
    chat = [
        {"role": "user", "content": "أ"},
        {"role": "assistant", "content": "ب"},
        {"role": "user", "content": prompt},
    ]
    with llama_cpp(export_model(model, "gguf", tmp_path / "m.gguf", tokenizer=wide_tokenizer)) as ask:
        text = ask("/completion", prompt=prompt, n_predict=40, temperature=0)["content"]
        # llama.cpp's GPT-2 has the tanh GELU, from a table in fp16.
        tolerance = 1e-4 if arch == "ruqlm" else 1e-2
        torch.testing.assert_close(*log_probabilities(ask, model, ids + written[:20].tolist()), atol=tolerance, rtol=0)
        rendered = ask("/apply-template", messages=chat)["prompt"]
        chat_ids = ask("/tokenize", content=rendered, add_special=True)["tokens"]
    assert len(text.split()) > 10 and text == wide_tokenizer.decode(written, skip_special_tokens=True)
    assert chat_ids == wide_tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "yarn"},
        {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_llama_cpp_applies_each_rope_scaling(llama_cpp, storyteller, wide_tokenizer, tmp_path, scaling):
    config = copy.deepcopy(storyteller("ruqlm").config)
    config.rope_parameters |= scaling | {"factor": 2.0, "original_max_position_embeddings": 32}
    config.tie_word_embeddings = False
    model = RuqLMForCausalLM(config).eval()
    model.load_state_dict(storyteller("ruqlm").state_dict())
    ids = wide_tokenizer(next(iter(sample_stories(1)))).input_ids[:50]
    with llama_cpp(export_model(model, "gguf", tmp_path / "m.gguf", tokenizer=wide_tokenizer)) as ask:
        theirs, ours = log_probabilities(ask, model, ids)
        unscaled = log_probabilities(ask, storyteller("ruqlm"), ids)[1]
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)
    assert (theirs - unscaled).abs().max() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"), [({"dtype": "f16"}, 0.02), ({"int8": True}, 0.2)], ids=["F16", "Q8_0"]
)
def test_llama_cpp_runs_the_smaller_files(llama_cpp, storyteller, wide_tokenizer, tmp_path, arch, options, tolerance):
    file = export_model(storyteller(arch), "gguf", tmp_path / "m.gguf", tokenizer=wide_tokenizer, **options)
    ids = wide_tokenizer(next(iter(sample_stories(1)))).input_ids[:30]
    with llama_cpp(file) as ask:
        torch.testing.assert_close(*log_probabilities(ask, storyteller(arch), ids), atol=tolerance, rtol=0)
