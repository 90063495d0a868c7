"""The stock Trainer, with the stock collators."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

ROWS = [[1, 40, 41, 42, 43, 44, 45, 46, 2], [1, 50, 2], [1, 60, 61, 62, 2], [1, 70, 71, 72, 73, 74, 2]]
ANSWERS = [[-100, -100, *row[2:]] for row in ROWS]
TAGS = [[-100, *(token % 3 for token in row[1:])] for row in ROWS]
PAIRS = [[1.0, 0.0], [1.0, 1.0], [0.0, 0.0], [0.0, 1.0]]
# name: (head, config, each row's labels, collator)
TASKS = {
    "text": ("ForCausalLM", {}, None, lambda tokenizer: DataCollatorForLanguageModeling(tokenizer, mlm=False)),
    "answers": ("ForCausalLM", {}, ANSWERS, DataCollatorForSeq2Seq),
    "packed": ("ForCausalLM", {}, None, lambda _: DataCollatorWithFlattening()),
    "tags": ("ForTokenClassification", dict(num_labels=3), TAGS, DataCollatorForTokenClassification),
    "one label": ("ForSequenceClassification", dict(num_labels=3), [2, 0, 1, 1], DataCollatorWithPadding),
    "many labels": ("ForSequenceClassification", dict(num_labels=2), PAIRS, DataCollatorWithPadding),
    "regression": ("ForSequenceClassification", dict(num_labels=1), [0.5, -1.0, 2.0, 0.0], DataCollatorWithPadding),
}


def plain_loss(model, task, smoothing):
    """The mean over every prediction, with each row run alone and unpadded."""
    head, _, labels, _ = TASKS[task]
    logits = [model(torch.tensor([row])).logits[0] for row in ROWS]
    labels = [torch.tensor(label) for label in labels or ROWS]
    if head == "ForCausalLM":
        logits, labels = [row[:-1] for row in logits], [row[1:] for row in labels]
    join = torch.stack if head == "ForSequenceClassification" else torch.cat
    logits, labels = join(logits), join(labels)
    if task == "regression":
        return F.mse_loss(logits[:, 0], labels)
    if task == "many labels":
        return F.binary_cross_entropy_with_logits(logits, labels)
    return F.cross_entropy(logits, labels, label_smoothing=smoothing)


def trainer_for(model, task, tokenizer, settings, **options):
    _, _, labels, collator = TASKS[task]
    rows = [{"input_ids": row} | ({"labels": labels[index]} if labels else {}) for index, row in enumerate(ROWS)]
    return Trainer(model, TrainingArguments(**settings), collator(tokenizer), rows, rows, tokenizer, **options)


@pytest.mark.parametrize(
    ("task", "smoothing"), [*((task, 0.0) for task in TASKS), ("text", 0.1), ("tags", 0.1), ("one label", 0.1)]
)
@pytest.mark.parametrize(
    ("batch", "accumulated", "side"),
    [(4, 1, "right"), (1, 4, "right"), (2, 2, "left")],
)
def test_however_it_is_batched_a_step_has_the_plain_mean_loss_and_its_gradient(
    arch, tiny_model, tokenizer, settings, monkeypatch, task, smoothing, batch, accumulated, side
):
    model = tiny_model(arch, TASKS[task][0], **TASKS[task][1])
    before = copy.deepcopy(model)
    loss = plain_loss(before, task, smoothing)
    loss.backward()

    monkeypatch.setattr(tokenizer, "padding_side", side)
    settings |= dict(per_device_train_batch_size=batch, gradient_accumulation_steps=accumulated)
    trainer = trainer_for(model, task, tokenizer, settings | dict(label_smoothing_factor=smoothing))
    if side == "left" and task == "text":  # this collator makes a target of the <s> that follows padding
        trainer.data_collator = lambda rows, collate=trainer.data_collator: without_start_labels(collate(rows))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.train()

    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(old - new, old.grad, rtol=1e-4, atol=1e-5)


def without_start_labels(batch):
    batch["labels"][batch["labels"] == 1] = -100
    return batch


@pytest.mark.parametrize("task", ["text", "tags", "one label"])
def test_a_run_learns_saves_and_resumes_to_the_same_weights(arch, tiny_model, tokenizer, settings, task, tmp_path):
    settings |= dict(optim="adamw_torch", learning_rate=3e-3, lr_scheduler_type="linear", max_steps=8)
    settings |= dict(per_device_train_batch_size=2, save_strategy="steps", save_steps=5, gradient_checkpointing=True)
    head, config = TASKS[task][0], TASKS[task][1] | dict(dropout=0.1)
    whole = trainer_for(tiny_model(arch, head, **config), task, tokenizer, settings)
    start = whole.evaluate()["eval_loss"]
    whole.train()
    assert whole.evaluate()["eval_loss"] < 0.95 * start

    resumed = trainer_for(tiny_model(arch, head, seed=1, **config), task, tokenizer, settings)
    resumed.train(resume_from_checkpoint=f"{settings['output_dir']}/checkpoint-5")
    resumed.save_model(tmp_path / "final")
    saved = type(whole.model).from_pretrained(tmp_path / "final")
    torch.testing.assert_close(saved.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_metrics_get_the_logits_alone_and_the_saved_model_keeps_its_cache(model, tokenizer, settings, tmp_path):
    trainer = trainer_for(
        model, "text", tokenizer, settings | dict(use_cache=True), compute_metrics=lambda p: {"shape": p[0].shape}
    )
    assert trainer.predict(trainer.eval_dataset).metrics["test_shape"] == (4, 9, len(tokenizer))
    trainer_for(model, "text", tokenizer, settings).save_model(tmp_path / "saved")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(torch.tensor(ROWS[:1])).cache is not None
