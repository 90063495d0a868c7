"""TRL's supervised and preference trainers."""

import math

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from ruqlm_hf.hub.card import card_for_repository

TURNS = [("من ذهب إلى الحديقة؟", "ذهب الولد"), ("ماذا رأى؟", "رأى قطة صغيرة تحت الشجرة"), ("ثم؟", "عاد")]


def surprise(model, ids, start=1):
    """The loss of each token from `start` on, with the row run alone."""
    ids = torch.tensor(ids)
    with torch.no_grad():
        return F.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none")


def answer_surprise(model, tokenizer, question, answer):
    """The same for a chat's answer and its end token, spelled out without the template."""
    question, answer = (tokenizer(text, add_special_tokens=False).input_ids for text in (question, answer))
    return surprise(model, [1, 4, *question, 5, *answer, 2], start=len(question) + 3)


def chat(role, text):
    return [{"role": role, "content": text}]


@pytest.mark.parametrize("lora", [None, LoraConfig()], ids=["full", "lora"])
def test_packed_documents_have_the_loss_that_they_have_alone(model, tokenizer, settings, lora):
    texts = [" ".join(turn) for turn in TURNS]
    expected = torch.cat([surprise(model, [*tokenizer(text).input_ids, 2]) for text in texts]).mean()
    arguments = SFTConfig(**settings | dict(packing=True, max_length=64))
    data = Dataset.from_dict({"text": texts})
    trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora)
    assert len(trainer.train_dataset) < len(texts)
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("packing", [False, True])
def test_assistant_only_loss_scores_each_answer_and_its_end(model, tokenizer, settings, packing, tmp_path):
    expected = torch.cat([answer_surprise(model, tokenizer, *turn) for turn in TURNS]).mean()
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    data = Dataset.from_dict({"messages": [chat("user", ask) + chat("assistant", say) for ask, say in TURNS]})
    settings |= dict(assistant_only_loss=True, packing=packing, max_length=64, learning_rate=0.05, max_steps=3)
    trainer = SFTTrainer(str(tmp_path / "base"), SFTConfig(**settings), train_dataset=data)
    trainer.train()
    first, _, last = (entry["loss"] for entry in trainer.state.log_history[:3])
    assert first == pytest.approx(expected.item(), rel=1e-5)
    assert last < first
    trainer.create_model_card()
    card = card_for_repository((tmp_path / "run" / "README.md").read_text(encoding="utf-8"), "run", "owner/chat")
    assert 'model="owner/chat", trust_remote_code=True' in card


def test_dpo_moves_the_model_towards_the_chosen_answers(model, tokenizer, settings, tmp_path):
    def margins(model):
        return torch.stack(
            [
                answer_surprise(model, tokenizer, ask, "لا").sum() - answer_surprise(model, tokenizer, ask, say).sum()
                for ask, say in TURNS
            ]
        )

    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    rows = [
        {"prompt": chat("user", ask), "chosen": chat("assistant", say), "rejected": chat("assistant", "لا")}
        for ask, say in TURNS
    ]
    arguments = DPOConfig(**settings | dict(learning_rate=0.05, max_steps=2, max_length=64))
    trainer = DPOTrainer(str(tmp_path / "base"), args=arguments, train_dataset=Dataset.from_list(rows))
    trainer.train()

    first = trainer.state.log_history[0]
    chosen = torch.stack([answer_surprise(model, tokenizer, *turn).sum() for turn in TURNS])
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-5)  # the model starts as its own reference
    assert first["logps/chosen"] == pytest.approx(-chosen.mean().item(), rel=1e-5)
    assert (margins(trainer.model.eval()) > margins(model)).all()
