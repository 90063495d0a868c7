"""Datasets and tokenizers by Hub id, through the real clients and a loopback stand-in."""

import pytest

from ruqlm_hf import RuqLMError, read_documents
from ruqlm_hf.data.reader import read_records
from ruqlm_hf.data.records import Conversation
from ruqlm_hf.data.tokenizer import load_tokenizer


def test_a_dataset_gives_its_training_split(hub):
    files = {
        "train.jsonl": '{"id": 1, "Story": "قصة"}\n{"id": 2, "Story": "حكاية"}\n',
        "test.jsonl": '{"id": 3, "Story": "x"}\n',
    }
    hub.seed("someone/stories", files, "datasets")
    assert list(read_documents("someone/stories")) == ["قصة", "حكاية"]


def test_a_dataset_of_conversations(hub):
    chat = '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}\n'
    hub.seed("someone/chats", {"train.jsonl": chat}, "datasets")
    assert list(read_records("someone/chats")) == [Conversation((("user", "Q"), ("assistant", "A")))]


def test_a_missing_dataset_is_one_line(hub):
    with pytest.raises(RuqLMError, match=r"^someone/absent is no local path, and can't be read as a Hub dataset: .+$"):
        list(read_documents("someone/absent"))


def test_a_mistyped_file_is_not_looked_for_on_the_hub(hub):
    with pytest.raises(RuqLMError, match="no such file"):
        list(read_documents("corpora/stories.jsonl"))
    assert not hub.requests


def test_a_tokenizer_loads_by_name(hub, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    hub.seed("someone/tokenizer", {path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert load_tokenizer("someone/tokenizer").get_vocab() == tokenizer.get_vocab()
    with pytest.raises(RuqLMError, match="someone/absent"):
        load_tokenizer("someone/absent")
