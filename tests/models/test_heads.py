"""The classification heads."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, pipeline

ROWS = [[1, 40, 41, 42, 43, 44], [1, 50, 51], [1, 60, 61, 62]]
AUTO = {
    "ForSequenceClassification": AutoModelForSequenceClassification,
    "ForTokenClassification": AutoModelForTokenClassification,
}


def padded(side):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ROWS], True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def alone(model, row):
    """Every token's scores, from the backbone and the head's matrix."""
    return model.model(torch.tensor([row])).last_hidden_state[0] @ model.score.weight.T


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("embedded", [False, True])
def test_a_padded_text_is_scored_at_its_last_token(arch, tiny_model, side, embedded):
    model, batch = tiny_model(arch, "ForSequenceClassification", num_labels=3), padded(side)
    if embedded:
        batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    torch.testing.assert_close(model(**batch).logits, torch.stack([alone(model, row)[-1] for row in ROWS]))


def test_without_a_mask_the_pad_id_marks_the_end(arch, tiny_model):
    model = tiny_model(arch, "ForSequenceClassification")
    found = model(padded("right")["input_ids"]).logits
    torch.testing.assert_close(found, torch.stack([alone(model, row)[-1] for row in ROWS]))


def test_a_last_token_that_is_also_the_pad_id_counts_when_the_mask_says_so(arch, tiny_model):
    model = tiny_model(arch, "ForSequenceClassification", pad_token_id=2)
    found = model(torch.tensor([[1, 40, 2, 2]]), torch.tensor([[1, 1, 1, 0]])).logits[0]
    torch.testing.assert_close(found, alone(model, [1, 40, 2])[-1])


@pytest.mark.parametrize("side", ["left", "right"])
def test_token_scores_and_their_loss_ignore_padding(arch, tiny_model, side):
    model, batch = tiny_model(arch, "ForTokenClassification", num_labels=5), padded(side)
    real = batch["attention_mask"].bool()
    labels = torch.where(real, batch["input_ids"] % 5, -100)
    out, expected = model(**batch, labels=labels), torch.cat([alone(model, row) for row in ROWS])
    torch.testing.assert_close(out.logits[real], expected)
    torch.testing.assert_close(out.loss, F.cross_entropy(expected, labels[real]))


def binary(logits, labels):
    return F.binary_cross_entropy_with_logits(logits[labels >= 0], labels[labels >= 0].float())


@pytest.mark.parametrize(
    ("config", "labels", "problem", "loss"),
    [
        (dict(num_labels=3), [2, 0, 1], "single_label_classification", F.cross_entropy),
        (dict(num_labels=3), [2, -100, 1], "single_label_classification", F.cross_entropy),
        (dict(num_labels=2), [[1.0, 0.0], [1.0, 1.0], [0.0, 0.0]], "multi_label_classification", binary),
        (dict(num_labels=2), [[1, 0], [1, -100], [0, 0]], "multi_label_classification", binary),
        (dict(num_labels=1), [0.5, -100.0, 3.0], "regression", lambda x, y: F.mse_loss(x[:, 0], y)),
        (dict(num_labels=1), [[1], [4], [5]], "regression", lambda x, y: F.mse_loss(x, y.float())),
        (dict(num_labels=2, problem_type="regression"), [[0.5, 2.0], [1.0, 0.0], [3.0, 1.0]], "regression", F.mse_loss),
    ],
)
def test_each_problem_type_has_torchs_own_mean_loss(arch, tiny_model, config, labels, problem, loss):
    model, labels = tiny_model(arch, "ForSequenceClassification", **config), torch.tensor(labels)
    out = model(**padded("left"), labels=labels)
    assert model.config.problem_type == problem
    torch.testing.assert_close(out.loss, loss(out.logits, labels))


@pytest.mark.parametrize(("head", "shape"), [("ForSequenceClassification", (3,)), ("ForTokenClassification", (3, 6))])
def test_ignored_labels_and_an_empty_row_give_no_nan(arch, tiny_model, head, shape):
    batch = padded("left")
    batch["attention_mask"][1] = 0
    out = tiny_model(arch, head)(**batch, labels=torch.full(shape, -100))
    assert out.loss == 0
    assert out.logits.isfinite().all()


@pytest.mark.parametrize("head", AUTO)
@pytest.mark.parametrize("tied", [True, False])
def test_a_head_starts_from_a_language_models_folder(arch, tiny_model, head, tied, tmp_path):
    source = tiny_model(arch, tie_word_embeddings=tied)
    source.save_pretrained(tmp_path)
    model, report = AUTO[head].from_pretrained(tmp_path, num_labels=40, output_loading_info=True)
    assert set(report["missing_keys"]) == {"score.weight"}
    torch.testing.assert_close(model.model.state_dict(), source.model.state_dict(), rtol=0, atol=0)
    assert model.score.weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_pipelines_give_each_text_its_own_labels_in_a_batch(arch, tiny_model, tokenizer, side, tmp_path):
    texts, names = ["ذهب الولد إلى الحديقة", "قطة"], {0: "one", 1: "two", 2: "three"}

    def run(task, head, **options):
        model = tiny_model(arch, head, vocab_size=len(tokenizer), id2label=names)
        model.save_pretrained(tmp_path / head)
        tokenizer.save_pretrained(tmp_path / head)
        pipe = pipeline(task, str(tmp_path / head), device="cpu")
        pipe.tokenizer.padding_side = side
        return pipe(texts, batch_size=2, **options), [alone(model, tokenizer(text).input_ids) for text in texts]

    for found, scores in zip(*run("text-classification", "ForSequenceClassification"), strict=True):
        best = scores[-1].softmax(-1).max(-1)
        assert found == {"label": names[best.indices.item()], "score": pytest.approx(best.values.item(), abs=1e-5)}
    for found, scores in zip(*run("token-classification", "ForTokenClassification"), strict=True):
        assert [token["entity"] for token in found] == [names[index] for index in scores[1:].argmax(-1).tolist()]
