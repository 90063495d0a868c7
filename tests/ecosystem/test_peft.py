"""PEFT's adapters."""

import pytest
import torch
from peft import LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

IDS = torch.tensor([[1, 40, 41, 42, 43, 44, 45, 2]])
GREEDY = dict(max_new_tokens=8, do_sample=False, eos_token_id=None)


def fit(model, settings, labels=IDS[0]):
    """Train a few steps, and return the losses."""
    arguments = TrainingArguments(**settings | dict(optim="adamw_torch", learning_rate=1e-2, max_steps=4))
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": labels}])
    trainer.train()
    model.eval()
    return [entry["loss"] for entry in trainer.state.log_history[:-1]]


def test_lora_adapts_every_projection_by_default_and_nothing_else(model, settings):
    projections = {name for name, _ in model.named_modules() if name.endswith("_proj")}
    before = model(IDS, labels=IDS)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    assert set(adapted.targeted_module_names) == projections

    losses = fit(adapted, settings)
    assert losses[0] == pytest.approx(before.loss.item(), rel=1e-5)
    assert losses[-1] < 0.9 * losses[0]
    with adapted.disable_adapter():
        torch.testing.assert_close(adapted(IDS).logits, before.logits)


def test_an_adapter_reloads_and_generates_what_its_merged_model_does(model, settings, tmp_path):
    model.save_pretrained(tmp_path / "base")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), LoraConfig(task_type="CAUSAL_LM"))
    fit(adapted, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    untrained = model.generate(IDS[:, :2], **GREEDY).tolist()

    reloaded = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        PeftModel.from_pretrained(model, tmp_path / "adapter"),
    )
    written = [each.generate(IDS[:, :2], **GREEDY).tolist() for each in (adapted, *reloaded)]
    assert written == [adapted.merge_and_unload().generate(IDS[:, :2], **GREEDY).tolist()] * 3
    assert written[0] != untrained


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({}, True),
        (dict(use_dora=True), True),
        (dict(modules_to_save=["lm_head"]), False),
        (dict(modules_to_save=["embed_tokens"]), False),
        (dict(modules_to_save=["embed_tokens", "lm_head"]), False),
        (dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
        (dict(trainable_token_indices=[40, 41]), True),
    ],
)
def test_a_merged_model_reloads_to_the_same_logits(model, settings, options, tied, tmp_path):
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    fit(adapted, settings)
    expected = adapted(IDS).logits
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(reloaded(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert reloaded.config.tie_word_embeddings == tied


@pytest.mark.parametrize(
    ("head", "task", "labels"),
    [("ForSequenceClassification", "SEQ_CLS", 1), ("ForTokenClassification", "TOKEN_CLS", IDS[0] % 2)],
)
def test_lora_trains_and_saves_a_classifiers_head(arch, tiny_model, settings, head, task, labels, tmp_path):
    adapted = get_peft_model(tiny_model(arch, head), LoraConfig(task_type=task))
    losses = fit(adapted, settings, labels)
    assert losses[-1] < 0.9 * losses[0]
    adapted.save_pretrained(tmp_path / "adapter")
    base = tiny_model(arch, head)
    base.score.weight.data.zero_()
    torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path / "adapter")(IDS).logits, adapted(IDS).logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_a_learned_prompt_trains_and_generates_what_its_forward_predicts(model, settings, method):
    adapted = get_peft_model(model, method(task_type="CAUSAL_LM", num_virtual_tokens=3))
    losses = fit(adapted, settings)
    assert losses[-1] < losses[0]
    tokens = adapted.generate(input_ids=IDS, attention_mask=torch.ones_like(IDS), **GREEDY)
    assert adapted(tokens[:, :-1]).logits[:, -8:].argmax(-1).tolist() == tokens[:, -8:].tolist()
