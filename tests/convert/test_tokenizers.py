"""Tokenizers that come with a checkpoint."""

import json

import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer, RobertaTokenizer, pipeline

from ruqlm_hf import RuqLMError, convert_checkpoint, export_model, load_model
from ruqlm_hf.convert.native import to_native
from ruqlm_hf.data.encoding import encode_prompt
from ruqlm_hf.data.tokenizer import save_tokenizer

PROMPT = "كان هناك أرنب"


@pytest.fixture
def checkpoint(tiny_model, tmp_path):
    (tmp_path / "run").mkdir()
    torch.save(to_native(tiny_model("ruqlm", vocab_size=320)), tmp_path / "run/last.pt")
    return tmp_path / "run/last.pt"


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "add_bos_token": True, "add_eos_token": True},
    ],
)
def test_a_template_that_ends_prompts_does_not_spoil_generation(third_party, checkpoint, tmp_path, settings):
    original = third_party()
    ids = original.encode(PROMPT).ids
    original.enable_padding(length=30, pad_id=1, pad_token="<pad>")
    original.enable_truncation(4)
    original.save(str(checkpoint.with_name("tokenizer.json")))
    if settings:
        checkpoint.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    model = convert_checkpoint(checkpoint, tmp_path / "out")

    assert ids[-1] == 2
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(PROMPT).input_ids == ids[:-1]
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode(PROMPT).ids == ids[:-1]
    generator = pipeline("text-generation", str(tmp_path / "out"), device="cpu")
    written = generator(PROMPT, do_sample=False, max_new_tokens=1, return_tensors=True)[0]["generated_token_ids"]
    assert written == [*ids[:-1], model(torch.tensor([ids[:-1]])).logits[0, -1].argmax().item()]
    for stored in (generator.model.config, generator.model.generation_config):
        assert (stored.bos_token_id, stored.pad_token_id, stored.eos_token_id) == (0, 1, 2)


def test_a_tokenizer_class_does_not_put_the_end_token_back(third_party, checkpoint, tmp_path):
    third_party(("<s>", "<pad>", "</s>", "<unk>", "<mask>")).model.save(str(tmp_path))
    original = RobertaTokenizer.from_pretrained(tmp_path)
    original.save_pretrained(checkpoint.parent)
    convert_checkpoint(checkpoint, tmp_path / "out")
    *ids, end = original(PROMPT).input_ids
    assert end == 2 and AutoTokenizer.from_pretrained(tmp_path / "out")(PROMPT).input_ids == ids


def test_an_opening_token_of_an_unusual_name_opens_our_prompts_too(third_party, checkpoint, tmp_path):
    original = third_party(("<go>", "</s>"))
    original.post_processor = processors.TemplateProcessing("<go> $A", special_tokens=[("<go>", 0)])
    original.save(str(checkpoint.with_name("tokenizer.json")))
    convert_checkpoint(checkpoint, tmp_path / "out")
    assert encode_prompt(AutoTokenizer.from_pretrained(tmp_path / "out"), PROMPT) == original.encode(PROMPT).ids


@pytest.mark.parametrize("named", ["bpe-vocab.json", "bpe-merges.txt", "."])
def test_a_vocab_and_merges_pair_keeps_its_ids(third_party, cli, checkpoint, tmp_path, texts, named):
    original = third_party(("<|endoftext|>", "<|sep|>"), prefix_space=False)
    original.model.save(str(tmp_path), "bpe")
    merges = tmp_path / "bpe-merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    result = cli("convert", checkpoint, "--out", tmp_path / "out", "--tokenizer", tmp_path / named)
    assert "assumed eos_token=<|endoftext|> (id 0)" in result.err
    converted = AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in [*texts, "a<|sep|>b"]:
        assert converted(text).input_ids == original.encode(text).ids
        assert converted.decode(converted(text).input_ids) == text
    assert (len(converted), converted.pad_token, converted.bos_token) == (320, None, None)


def test_a_merges_file_that_is_cut_short_is_refused(third_party, checkpoint, tmp_path):
    third_party().model.save(str(checkpoint.parent))
    merges = checkpoint.with_name("merges.txt")
    merges.write_bytes(b"".join(merges.read_bytes().splitlines(keepends=True)[:-20]))
    with pytest.raises(RuqLMError, match=r"merges\.txt makes 20 of its tokens"):
        convert_checkpoint(checkpoint, tmp_path / "out")


def test_our_role_tokens_bring_the_chat_template(third_party, checkpoint, tmp_path):
    third_party(("<s>", "<pad>", "</s>", "<|user|>", "<|assistant|>")).save(str(checkpoint.with_name("tokenizer.json")))
    convert_checkpoint(checkpoint, tmp_path / "out")
    chat = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "<s><|user|>hi<|assistant|>"


def test_the_size_is_checked_against_the_models(cli, checkpoint, tokenizer, tiny_model, tmp_path):
    save_tokenizer(tokenizer, checkpoint.parent)
    refused = cli("convert", checkpoint, "--out", tmp_path / "out")
    assert refused.code == 1 and "512 entries and the model only 320" in refused.err
    assert cli("convert", checkpoint, "--out", tmp_path / "out", "--no-tokenizer").code == 0
    torch.save(to_native(tiny_model("ruqlm", vocab_size=576)), checkpoint)
    padded = cli("convert", checkpoint, "--out", tmp_path / "out", "--force")
    assert padded.code == 0 and "512 entries and the model 576" in padded.err


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", '{"model": ', "can't be read as a tokenizer"),
        ("vocab.json", "{}", "needs its merges.txt"),
        ("tokenizer.json", None, "no end token of a usual name"),
    ],
)
def test_an_unusable_tokenizer_is_refused(third_party, checkpoint, tmp_path, file, content, message):
    (tmp_path / file).write_text(content or third_party(["<stop>"]).to_str(), encoding="utf-8")
    with pytest.raises(RuqLMError, match=message):
        convert_checkpoint(checkpoint, tmp_path / "out", tokenizer=tmp_path / file)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "bpe_tokenizer.json", "vocab.json"])
def test_the_advice_on_an_unusual_end_token_works(third_party, checkpoint, tmp_path, name):
    original = third_party(["<go>", "<stop>"])
    if name == "vocab.json":
        original.model.save(str(checkpoint.parent))
    else:
        original.save(str(checkpoint.with_name(name)))
    checkpoint.with_name("tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    assert convert_checkpoint(checkpoint, tmp_path / "out").generation_config.eos_token_id == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"eos_token": ', "tokenizer_config.json is not a JSON object"),
        ('{"pad_token": "<none>"}', "lacks <none>, which the settings beside it give as pad_token"),
        ('{"eos_token": "</s>", "model_max_length": "512"}', "tokenizer_config.json has a value of the wrong type"),
    ],
)
def test_unusable_settings_are_refused(third_party, checkpoint, tmp_path, settings, message):
    third_party().save(str(checkpoint.with_name("tokenizer.json")))
    checkpoint.with_name("tokenizer_config.json").write_text(settings)
    with pytest.raises(RuqLMError, match=message):
        convert_checkpoint(checkpoint, tmp_path / "out")


@pytest.mark.parametrize(("stated", "ends"), [(2, 0), (1, [0, 1]), ([0, 200], [0, 200])])
def test_an_ordinary_token_stops_an_export_only_if_it_was_chosen_for_this_tokenizer(
    third_party, tiny_model, tmp_path, stated, ends
):
    third_party(["<|endoftext|>", "<|stop|>"]).save(str(tmp_path / "tokenizer.json"))
    model = tiny_model("ruqlm", vocab_size=320, eos_token_id=stated)
    export_model(model, "stock", tmp_path / "stock", tokenizer=tmp_path / "tokenizer.json")
    assert load_model(tmp_path / "stock").generation_config.eos_token_id == ends


def test_an_export_also_stops_where_the_chat_template_ends_a_turn(saved, tiny_model, tokenizer, tmp_path):
    folder = saved(tiny_model("ruqlm", vocab_size=512), tokenizer)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|user|>\n{% endfor %}")
    export_model(folder, "stock", tmp_path / "stock")
    assert load_model(tmp_path / "stock").generation_config.eos_token_id == [2, 4]
