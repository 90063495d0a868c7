"""`evaluate_model` against a plain loop over the model."""

import json
import math

import pytest
import torch

from ruqlm_hf import RuqLMError, evaluate_model
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.data.tokenizer import save_tokenizer

TEXTS = ["ب", "قال </s> ثم سكت", "Plain English, with an emoji 🙂", *sample_stories(2, seed=9)]


@pytest.fixture
def corpus(tmp_path):
    file = tmp_path / "texts.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


@torch.no_grad()
def plain_loss(model, ids, first, stride):
    """One forward pass for each token from `first` on, over the window that holds it."""
    context, nats = model.config.max_position_embeddings, 0.0
    for index in range(first, len(ids)):
        start = max(math.ceil((index - context) / stride), 0) * stride
        nats -= model(torch.tensor([ids[start:index]])).logits[0, -1].log_softmax(-1)[ids[index]].item()
    return nats


@pytest.mark.parametrize(("context", "stride"), [(32, None), (32, 5), (130, None)])
def test_every_token_is_scored_once(arch, tiny_model, tokenizer, corpus, context, stride):
    model = tiny_model(arch, vocab_size=len(tokenizer), max_position_embeddings=context, dropout=0.5)
    documents = [[*tokenizer.encode(text, split_special_tokens=True), 2] for text in TEXTS]
    assert max(map(len, documents)) > context + 1
    nats = sum(plain_loss(model, ids, 1, stride or context) for ids in documents)
    tokens, size = sum(len(ids) - 1 for ids in documents), len("".join(TEXTS).encode())

    scores = evaluate_model(model.train(), corpus, tokenizer=tokenizer, stride=stride)
    assert (scores.documents, scores.tokens, scores.bytes) == (len(TEXTS), tokens, size)
    expected = nats / tokens, math.exp(nats / tokens), nats / math.log(2) / size
    assert (scores.loss, scores.perplexity, scores.bits_per_byte) == pytest.approx(expected, rel=1e-5)
    assert model.training


def test_only_an_answer_and_its_end_are_scored(tiny_model, tokenizer, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "من أنت؟", "completion": " أنا قط"}))
    model = tiny_model("ruqlm", vocab_size=len(tokenizer))
    prompt, answer = tokenizer.encode("من أنت؟"), [*tokenizer.encode(" أنا قط", add_special_tokens=False), 2]
    scores = evaluate_model(model, tmp_path / "pairs.jsonl", tokenizer=tokenizer)
    assert scores.tokens == len(answer)
    assert scores.loss == pytest.approx(plain_loss(model, prompt + answer, len(prompt), 32) / len(answer), rel=1e-5)


def test_the_command_prints_the_scores(tiny_model, tokenizer, corpus, tmp_path, cli):
    model = tiny_model("ruqlm", vocab_size=len(tokenizer))
    model.save_pretrained(tmp_path / "model")
    save_tokenizer(tokenizer, tmp_path / "model")
    printed = json.loads(cli("eval", tmp_path / "model", corpus, "--json").out)
    assert list(printed) == ["documents", "bytes", "tokens", "loss", "perplexity", "bits_per_byte"]
    assert printed["loss"] == pytest.approx(evaluate_model(model, corpus, tokenizer=tokenizer).loss)
    assert f"{printed['bits_per_byte']:.4f}" in cli("eval", tmp_path / "model", corpus).out


def test_what_cannot_be_scored_is_refused(tiny_model, tokenizer, corpus, tmp_path):
    with pytest.raises(RuqLMError, match="the model only 96"):
        evaluate_model(tiny_model("ruqlm"), corpus, tokenizer=tokenizer)
    model = tiny_model("ruqlm", vocab_size=len(tokenizer))
    with pytest.raises(RuqLMError, match="--stride"):
        evaluate_model(model, corpus, tokenizer=tokenizer, stride=33)
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(RuqLMError, match="no text"):
        evaluate_model(model, tmp_path / "empty.txt", tokenizer=tokenizer)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RuqLMError, match="not finite"):
        evaluate_model(model, corpus, tokenizer=tokenizer)
