import errno
import gzip
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ruqlm_hf import RuqLMError, train_tokenizer
from ruqlm_hf.data import cache, split
from ruqlm_hf.data import corpus as corpus_module
from ruqlm_hf.data.corpus import Corpus
from ruqlm_hf.data.encoding import encode_prompt
from ruqlm_hf.data.records import Completion, Passage
from ruqlm_hf.data.stories import sample_stories

STORIES = sample_stories(200)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("RUQLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/tokens"


def sides(corpus):
    return [[record.text for record in corpus.records(held_out)] for held_out in (False, True)]


def targets(rows):
    return [label for row in rows for label in row["labels"][1:].tolist() if label != -100]


def segments(rows):
    """The (ids, labels) of each stretch of a row that the model sees apart, padding aside."""
    for row in rows:
        starts = (row["position_ids"] == 0).nonzero().flatten()[1:]
        for ids, labels in zip(row["input_ids"].tensor_split(starts), row["labels"].tensor_split(starts), strict=True):
            if ids.any():
                yield ids.tolist(), labels[labels != -100].tolist()


def test_a_twentieth_is_held_out_in_whole_documents():
    corpus = Corpus.from_texts(STORIES)
    train, valid = sides(corpus)
    assert sorted(train + valid) == sorted(STORIES)
    assert 9 <= len(valid) <= 12
    assert (corpus.documents, corpus.bytes, corpus.has_answers) == (200, len("".join(STORIES).encode()), False)
    assert list(corpus.tokenizer_texts()) == train
    assert sorted(sides(Corpus.from_texts(reversed(STORIES)))[1]) == sorted(valid)


def test_a_large_corpus_holds_out_a_capped_even_draw(monkeypatch):
    monkeypatch.setattr(split, "MAX_BYTES", 1000)
    valid = sides(Corpus.from_texts(f"{number:05}" for number in range(20_000)))[1]
    assert len(valid) == 200
    assert all(30 < sum(int(text) // 5000 == quarter for text in valid) < 70 for quarter in range(4))


@given(copies=st.lists(st.integers(1, 30), min_size=30, max_size=40), seed=st.integers())
def test_duplicates_never_straddle_the_split(copies, seed):
    texts = [story + " " * (copy % 2) for story, count in zip(STORIES, copies, strict=False) for copy in range(count)]
    random.Random(seed).shuffle(texts)
    train, valid = ({text.strip() for text in side} for side in sides(Corpus.from_texts(texts)))
    assert train and valid and not train & valid


@pytest.mark.parametrize("texts", [["a b c d e f"], [STORIES[0]], [STORIES[0]] * 100, STORIES[:2], ["a b " * 4000]])
def test_neither_side_is_ever_empty(texts):
    train, valid = map("".join, sides(Corpus.from_texts(texts)))
    assert train.strip() and valid.strip()
    assert len(train) + len(valid) == len("".join(texts))


@pytest.mark.parametrize("texts, message", [([], "no text"), ([" "], "no text"), (["a"] * 9, "too small")])
def test_a_corpus_with_too_little_is_refused(texts, message):
    with pytest.raises(RuqLMError, match=message):
        Corpus.from_texts(texts)


@pytest.mark.parametrize("joint", ["\n", " "])
def test_one_long_text_is_split_evenly_with_one_end_token(tokenizer, joint):
    text = joint.join(STORIES)
    corpus = Corpus.from_texts([text])
    train, valid = corpus.tokenize(tokenizer, 128)
    places = [text.index(piece) / len(text) for piece in sides(corpus)[1]]
    assert min(places) < 0.3 and max(places) > 0.7
    assert 0.045 < valid.bytes / corpus.bytes < 0.065
    assert train.bytes + valid.bytes == corpus.bytes
    assert sorted(targets(train) + targets(valid)) == sorted([*encode_prompt(tokenizer, text)[1:], 2])
    # What follows a held-out piece must not read as the continuation of what precedes it.
    assert all(tokenizer.decode(ids, skip_special_tokens=True).strip("\ufffd") in text for ids, _ in segments(train))


def test_the_users_own_validation_text_is_never_trained_on(write, caplog):
    data, own = write("a.jsonl", STORIES[:10]), write("b.jsonl", STORIES[8:12])
    corpus = Corpus.from_sources(data, validation=own)
    assert sides(corpus) == [STORIES[:8], STORIES[8:12]]
    assert "are not trained on" in caplog.text
    assert corpus.digest != Corpus.from_sources(data).digest
    with pytest.raises(RuqLMError, match="all of the training text"):
        Corpus.from_sources(data, validation=[data])


def test_the_tokenizer_sample_is_bounded_and_even(monkeypatch):
    monkeypatch.setattr(corpus_module, "TOKENIZER_SAMPLE_BYTES", 1000)
    corpus = Corpus.from_texts(f"{number:05}" for number in range(4000))
    sample = list(corpus.tokenizer_texts())
    assert not set(sample) & set(sides(corpus)[1])
    assert all(40 < sum(int(text) // 1000 == quarter for text in sample) < 55 for quarter in range(4))


def test_the_digest_follows_content_alone(write):
    digest = Corpus.from_texts(STORIES).digest
    packed = gzip.compress("\r\n<|endoftext|>\r\n".join(STORIES).encode("utf-16"))
    assert Corpus.from_sources(write("a.txt.gz", packed)).digest == digest
    assert Corpus.from_sources([write("a.jsonl", STORIES[:7]), write("b.jsonl", STORIES[7:])]).digest == digest
    assert Corpus.from_texts([STORIES[0] + STORIES[1], *STORIES[2:]]).digest != digest


def test_rows_of_plain_text(tokenizer):
    a, b, c, d, e, f = tokenizer.convert_tokens_to_ids(list("abcdef"))
    train, valid = Corpus([Passage("ab"), Passage("cde")], [Passage("f")]).tokenize(tokenizer, 6)
    assert [{name: value.tolist() for name, value in row.items()} for row in train] == [
        {"input_ids": [1, a, b, 2, 1, c], "labels": [-100, a, b, 2, -100, c], "position_ids": [0, 1, 2, 3, 0, 1]},
        {"input_ids": [c, d, e, 2, 0, 0], "labels": [-100, d, e, 2, -100, -100], "position_ids": [0, 1, 2, 3, 0, 1]},
    ]
    assert all(value.dtype == torch.int64 for value in train[-1].values())
    assert (train.tokens, valid.tokens, valid.bytes, targets(valid)) == (9, 3, 1, [f, 2])


@given(context=st.integers(2, 300))
def test_every_token_is_a_target_once_at_any_row_length(tokenizer, context):
    train, _ = Corpus(map(Passage, STORIES[:3]), [Passage("a")]).tokenize(tokenizer, 64)
    expected = [token for story in STORIES[:3] for token in [*encode_prompt(tokenizer, story)[1:], 2]]
    assert targets(train.with_context(context)) == expected


def test_documents_stay_apart_when_one_token_starts_and_ends_them(foreign):
    train, _ = Corpus([Passage("a"), Passage("b")], [Passage("c")]).tokenize(foreign["no_bos"], 8)
    assert train[0]["position_ids"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert train[0]["labels"].eq(0).tolist() == [False, False, True, False, False, True, False, False]


@given(sizes=st.lists(st.tuples(st.integers(0, 12), st.integers(1, 12)), min_size=1, max_size=30))
def test_examples_are_packed_whole_and_trained_on_their_answers(tokenizer, sizes):
    p, a = tokenizer.convert_tokens_to_ids(["p", "a"])
    corpus = Corpus([Completion("p" * prompt, "a" * answer) for prompt, answer in sizes], [Passage("x")])
    train, _ = corpus.tokenize(tokenizer, 26)
    expected = [([1, *[p] * prompt, *[a] * answer, 2], [*[a] * answer, 2]) for prompt, answer in sizes]
    assert sorted(segments(train)) == sorted(expected)
    assert corpus.has_answers
    assert train.tokens == sum(len(ids) for ids, _ in expected)
    assert sum(row["input_ids"].count_nonzero() <= 13 for row in train) <= 1


def test_an_over_long_example_keeps_its_answer(tokenizer, caplog):
    examples = [Completion("abcdefgh", "XYZ"), Completion("abc", "QRSTUVWXYZ"), Passage("text")]
    train, _ = Corpus(examples, [Passage("x")]).tokenize(tokenizer, 8)
    assert [tuple(map(tokenizer.decode, segment)) for segment in segments(train)] == [
        ("<s>text</s>", "text</s>"),
        ("<s>fghXYZ</s>", "XYZ</s>"),
        ("<s>cQRSTUV", "QRSTUV"),
    ]
    assert "context of 8 tokens: 1 lose the start of their prompt, 1 the end of their answer" in caplog.text


def test_rows_are_pickled_by_reference(tokenizer):
    train, _ = Corpus.from_texts(STORIES).tokenize(tokenizer, 64)
    assert len(pickle.dumps(train)) < 1000
    assert targets(pickle.loads(pickle.dumps(train))) == targets(train)


def test_the_cache_is_reused_but_never_stale(tokenizer, write, folder):
    def tokenize(text, tokenizer):
        os.utime(path := write("a.txt", text), (0, 0))
        train, _ = Corpus.from_sources(path, validation=write("b.txt", "x")).tokenize(tokenizer, 16)
        assert tokenizer.decode(targets(train)) == text + "</s>"
        return train.path.stat().st_ino

    first = tokenize("one", tokenizer)
    tokenizer("a call that leaves settings behind", truncation=True, max_length=2, padding=True)
    assert tokenize("one", tokenizer) == first
    assert tokenize("two", tokenizer) != first
    assert tokenize("one", train_tokenizer(["one", "one"])) != first
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])


@pytest.mark.parametrize("length", [0, 6, 400])
def test_a_damaged_cache_entry_is_rebuilt(tokenizer, folder, length):
    corpus = Corpus.from_texts(STORIES[:30])
    expected = targets(corpus.tokenize(tokenizer, 64)[0])
    for path in folder.iterdir():
        os.truncate(path, length)
    assert targets(corpus.tokenize(tokenizer, 64)[0]) == expected


def test_racing_writers_agree(tokenizer, folder):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: targets(Corpus.from_texts(STORIES).tokenize(tokenizer, 512)[0]), range(4)))
    assert results == [results[0]] * 4
    assert len(list(folder.iterdir())) == 2


def test_the_cache_drops_the_least_recently_used_and_only_its_own(tokenizer, folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1500)
    folder.mkdir(parents=True)
    for age, name in enumerate(["notes.txt", "old.ruqlm-tokens", "newer.ruqlm-tokens", "killed.ruqlm-partial"]):
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (age, age))
    train, valid = Corpus.from_texts(["a b c d e f"]).tokenize(tokenizer, 8)
    assert set(folder.iterdir()) == {train.path, valid.path, folder / "notes.txt", folder / "newer.ruqlm-tokens"}


def test_a_full_disk_is_named_and_leaves_no_entry(tokenizer, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RuqLMError, match="No space left on device; set RUQLM_CACHE"):
        Corpus.from_texts(STORIES).tokenize(tokenizer, 8)
    assert not list(folder.iterdir())
