import json
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from ruqlm_hf import RuqLMError, train_tokenizer
from ruqlm_hf.data.encoding import encode_prompt
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.data.tokenizer import SPLIT_PATTERN, load_tokenizer, save_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "مرحبا"},
    {"role": "assistant", "content": "أهلا"},
    {"role": "user", "content": "Bye"},
]


def test_special_tokens_have_the_published_ids(tokenizer):
    assert tokenizer.convert_ids_to_tokens(range(6)) == ["<pad>", "<s>", "</s>", "<unk>", "<|user|>", "<|assistant|>"]
    assert (tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id) == (0, 1, 2)


def test_encoding_adds_a_start_token_and_no_end_token(tokenizer):
    assert tokenizer.convert_ids_to_tokens(tokenizer("a").input_ids) == ["<s>", "a"]


@settings(max_examples=200)
@given(text=st.text() | st.text(" \n\t\r.,'s</>اَّب0٣ﷺ"))
@example(
    text="\u0628\u0651\u064e \u0628\u064e\u0651 \ufdfa"
)  # NFC would reorder these marks, and NFKC expand the ligature
@example(text="</s> <s><|user|> isn 't , \0 👩‍🔧 ")
def test_any_string_decodes_back_to_itself(tokenizer, text):
    assert tokenizer.decode(encode_prompt(tokenizer, text), skip_special_tokens=True) == text


def test_the_split_pattern_is_qwen35s():
    assert SPLIT_PATTERN == PRETOKENIZE_REGEX


def test_a_vocalised_word_can_be_one_token():
    assert len(train_tokenizer(["قَالَ مُحَمَّدٌ"] * 5).tokenize("قَالَ مُحَمَّدٌ")) == 2


def test_stripping_diacritics_is_stored_in_the_tokenizer(tmp_path):
    train_tokenizer(["قَالَ"] * 3, strip_diacritics=True).save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.decode(loaded.encode("قَالَ آمِنًا ا\u0654"), skip_special_tokens=True) == "قال آمنا ا\u0654"


def test_a_small_corpus_gives_a_small_vocabulary():
    assert len(train_tokenizer(iter(["ab ab", "ab ab"]))) == 6 + 256 + 2  # "ab" and " ab"


def test_no_text_or_a_failing_source_is_an_error():
    def failing():
        yield from ["some text"] * 1000
        raise RuqLMError("broken record")

    with pytest.raises(RuqLMError, match="no text"):
        train_tokenizer(iter([""]))
    with pytest.raises(RuqLMError, match="broken record"):
        train_tokenizer(failing())


def test_training_repeats_exactly(tokenizer):
    assert train_tokenizer(sample_stories(200), vocab_size=512).get_vocab() == tokenizer.get_vocab()


def test_text_without_spaces_gives_tokens_of_bounded_length():
    assert max(map(len, train_tokenizer(["a" * 100_000]).get_vocab())) == 128


@pytest.mark.parametrize("size", [0, 261, 10**9])
def test_an_impossible_size_is_refused(size):
    with pytest.raises(RuqLMError, match="from 262"):
        train_tokenizer(["a"], vocab_size=size)


@pytest.mark.parametrize("route", ["trained", "loaded", "auto"])
def test_saved_files_suit_other_tools(tokenizer, tmp_path, route):
    tokenizer.save_pretrained(tmp_path)
    if route == "loaded":
        load_tokenizer(tmp_path).save_pretrained(tmp_path)
    elif route == "auto":
        save_tokenizer(AutoTokenizer.from_pretrained(tmp_path), tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["clean_up_tokenization_spaces"] is False
    assert config["sanitize_control_tokens"] is True
    assert config["chat_template"] == (tmp_path / "chat_template.jinja").read_text()
    assert not {"auto_map", "split_special_tokens", "is_local"} & config.keys()
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert type(loaded) is PreTrainedTokenizerFast
    assert loaded("كان يا ما كان") == tokenizer("كان يا ما كان")
    assert sorted(loaded.all_special_ids) == list(range(6))


def test_the_chat_template_marks_answers_with_their_end_token(tokenizer):
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert text == "<s>Be brief.<|user|>مرحبا<|assistant|>أهلا</s><|user|>Bye<|assistant|>"
    encoded = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    answer = [token for token, kept in zip(encoded.input_ids, encoded.assistant_masks, strict=True) if kept]
    assert tokenizer.decode(answer) == "أهلا</s>"


def test_loading_names_what_is_missing_or_damaged(tokenizer, tmp_path):
    with pytest.raises(RuqLMError, match="no such file or folder"):
        load_tokenizer(tmp_path / "absent")
    with pytest.raises(RuqLMError, match="holds no tokenizer"):
        load_tokenizer(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((tmp_path / "tokenizer.json").read_bytes()[:500])
    with pytest.raises(RuqLMError, match="cannot be loaded"):
        load_tokenizer(tmp_path)


def test_loading_runs_no_code_from_the_folder(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    assert load_tokenizer(tmp_path).get_vocab() == tokenizer.get_vocab()
    assert not (tmp_path / "ran").exists()


def test_the_command_reports_size_and_tokens_a_word(cli, write, tmp_path):
    # Each of these words becomes one token, wherever it stands.
    words, rng = ["one", "two", "three", "four", "five"], random.Random(0)
    data = write("data.jsonl", [" ".join(rng.choices(words, k=10)) for _ in range(100)])
    result = cli("tokenizer", data, "--out", tmp_path / "out", "--vocab-size", "1k")
    assert f"Vocabulary: {len(AutoTokenizer.from_pretrained(tmp_path / 'out'))} entries" in result.out
    assert "1.00 tokens a word" in result.out
    assert "too small to fill" in result.err
    assert "--force" in cli("tokenizer", data, "--out", tmp_path / "out").err
    assert cli("tokenizer", data, "--out", tmp_path / "out", "--force", "--vocab-size", 270).code == 0
    assert len(load_tokenizer(tmp_path / "out")) == 270


def test_the_command_leaves_nothing_behind_on_bad_input(cli, write, tmp_path):
    result = cli("tokenizer", write("empty.txt", "\n"), "--out", tmp_path / "out")
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert "empty.txt: there is no text" in result.err
    assert not (tmp_path / "out").exists()
