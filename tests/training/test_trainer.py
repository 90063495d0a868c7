"""`RuqLMTrainer` as a drop-in `Trainer`, and the recipe behind its arguments."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from ruqlm_hf import RuqLMError, RuqLMTrainer, RuqLMTrainingArguments, preset
from ruqlm_hf.training import hardware
from ruqlm_hf.training.muon import Muon

QUIET = dict(use_cpu=True, disable_tqdm=True, save_strategy="no")


def rows(count=16, length=32, padding=None):
    ids = torch.randint(3, 96, (count, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.linspace(length // 2, length, count)[:, None]
    mask = {None: torch.ones_like(mask), "right": mask, "left": mask.flip(1)}[padding]
    labels = ids.masked_fill(~mask | (mask.cumsum(1) == 1), -100)
    return [dict(input_ids=i, attention_mask=m.long(), labels=y) for i, m, y in zip(ids, mask, labels, strict=True)]


def fresh():
    return AutoModelForCausalLM.from_config(preset("ruq-0.7m", vocab_size=96, n_layers=1))


@pytest.mark.parametrize(
    ("length", "padding", "options"),
    [
        (32, None, {}),
        (300, "right", {"gradient_accumulation_steps": 2}),
        (300, "left", {}),
        (300, None, {"activation_checkpointing": True}),
        (32, "right", {"label_smoothing_factor": 0.1}),
    ],
)
def test_plain_arguments_give_the_stock_trainers_result(arch, tiny_model, tmp_path, length, padding, options):
    outcomes = []
    for kind in (Trainer, RuqLMTrainer):
        args = TrainingArguments(tmp_path, max_steps=2, optim="sgd", learning_rate=0.5, **options, **QUIET)
        data = rows(length=length, padding=padding)
        trainer = kind(tiny_model(arch, max_position_embeddings=300), args, train_dataset=data, eval_dataset=data)
        loss = trainer.train().training_loss
        outcomes.append((loss, trainer.evaluate()["eval_loss"], trainer.state.total_flos, trainer.model.state_dict()))
    assert_close(outcomes[1], outcomes[0], rtol=1e-5, atol=1e-5)


def test_callbacks_metrics_and_an_overridden_loss_get_what_they_expect(tiny_model, tmp_path):
    seen = []

    class Watcher(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            seen.append(state.global_step)

    class Custom(RuqLMTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            out = model(**inputs)
            loss = out.loss + 1e-4 * out.logits.square().mean()
            return (loss, out) if return_outputs else loss

    for kind in (RuqLMTrainer, Custom):
        trainer = kind(
            tiny_model("ruqlm"),
            RuqLMTrainingArguments(tmp_path, max_steps=2, **QUIET),
            train_dataset=rows(),
            callbacks=[Watcher()],
            compute_metrics=lambda found: {"width": found.predictions.shape[-1]},
        )
        trainer.train()
        assert trainer.evaluate(rows())["eval_width"] == 96
    assert seen == [1, 2, 1, 2]


def test_given_settings_are_kept_even_where_they_equal_the_stock_defaults(tmp_path):
    given = dict(learning_rate=5e-5, per_device_train_batch_size=8, weight_decay=0.0, warmup_steps=0, bf16=False)
    args = RuqLMTrainingArguments(tmp_path, optim="adamw_torch", lr_scheduler_type="constant", **given, **QUIET)
    trainer = RuqLMTrainer(fresh(), args, train_dataset=rows())
    trainer.train()
    assert {name: getattr(trainer.args, name) for name in given} == given
    assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
    assert trainer.lr_scheduler.get_last_lr() == [5e-5, 5e-5]


def test_unset_arguments_follow_the_recipe_and_can_be_used_again(tmp_path):
    args = RuqLMTrainingArguments(tmp_path, max_steps=20, logging_steps=1, **QUIET)
    trainer = RuqLMTrainer(model_init=fresh, args=args, train_dataset=rows())
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, Muon)
    rates = [point["learning_rate"] / trainer.args.learning_rate for point in trainer.state.log_history[:-1]]
    assert rates == pytest.approx([0] + [1] * 10 + [step / 10 for step in range(9, 0, -1)])
    assert trainer.args.learning_rate > 1e-3 > args.learning_rate


def test_settings_changed_after_construction_count_as_given_and_the_rest_stay_open(tmp_path):
    args = replace(RuqLMTrainingArguments(tmp_path, **QUIET), max_steps=2)
    trainer = RuqLMTrainer(fresh(), args)
    trainer.train_dataset = rows()
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, Muon) and trainer.args.learning_rate > 1e-3
    args.learning_rate = 5e-5
    assert RuqLMTrainer(fresh(), args, train_dataset=rows()).args.learning_rate == 5e-5
    trainer = RuqLMTrainer(fresh(), args.set_optimizer("sgd"), train_dataset=rows())
    assert type(trainer.create_optimizer()) is torch.optim.SGD


def test_a_given_weight_decay_reaches_adapters(tmp_path):
    args = RuqLMTrainingArguments(tmp_path, weight_decay=0.3, **QUIET)
    optimizer = RuqLMTrainer(get_peft_model(fresh(), LoraConfig()), args, train_dataset=rows()).create_optimizer()
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.3]


def test_trained_weights_get_fine_tuning_rates_however_they_arrived(tmp_path, tiny_model):
    def rates(model):
        args = RuqLMTrainer(model, RuqLMTrainingArguments(tmp_path, **QUIET), train_dataset=rows()).args
        return torch.tensor([args.learning_rate, args.embedding_learning_rate])

    fresh().save_pretrained(tmp_path)
    loaded, copied = AutoModelForCausalLM.from_pretrained(tmp_path), fresh()
    copied.load_state_dict({name: weight + 0.01 for name, weight in loaded.state_dict().items()})
    scratch = rates(fresh())
    assert (rates(loaded) <= scratch / 2).all() and (rates(copied) <= scratch / 2).all()
    assert_close(rates(AutoModelForCausalLM.from_config(loaded.config)), scratch)


def test_the_recipe_trains_adapters_and_classifiers(tmp_path, tiny_model):
    labelled = [{"input_ids": row["input_ids"], "labels": index % 2} for index, row in enumerate(rows())]
    adapted = get_peft_model(tiny_model("ruqlm"), LoraConfig(task_type="CAUSAL_LM"))
    for model, data in ((adapted, rows()), (tiny_model("nanoslm", "ForSequenceClassification"), labelled)):
        args = RuqLMTrainingArguments(tmp_path, max_steps=20, **QUIET)
        trainer = RuqLMTrainer(model, args, train_dataset=data, eval_dataset=data)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before - 0.1


@pytest.mark.parametrize(("capability", "expected"), [("AVX2", False), ("AVX512", True)])
def test_bf16_is_chosen_only_where_the_cpu_has_it(monkeypatch, tmp_path, capability, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: capability == "AVX512")
    args = RuqLMTrainingArguments(tmp_path, use_cpu=True)
    assert (args.bf16, args.mixed_precision == "bf16", args.fp16) == (expected, expected, False)


def test_only_a_long_run_with_a_compiler_is_compiled(monkeypatch):
    def pays(tokens):
        return hardware.compiling_pays(preset("ruq-5m"), tokens, torch.device("cpu"), torch.float32)

    monkeypatch.setattr(hardware, "has_compiler", lambda: True)
    assert (pays(1e5), pays(1e9)) == (False, True)
    monkeypatch.undo()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not pays(1e9)


@pytest.mark.parametrize(("flag", "name"), [("is_fsdp_enabled", "FSDP"), ("is_deepspeed_enabled", "DeepSpeed")])
def test_muon_is_refused_where_weights_are_sharded(monkeypatch, tmp_path, flag, name):
    stock = Trainer.__init__

    def sharded(self, *args, **kwargs):  # neither engine runs on a CPU
        stock(self, *args, **kwargs)
        setattr(self, flag, True)

    monkeypatch.setattr(Trainer, "__init__", sharded)
    with pytest.raises(RuqLMError, match=name):
        RuqLMTrainer(fresh(), RuqLMTrainingArguments(tmp_path, **QUIET), train_dataset=rows())


@pytest.mark.slow
@pytest.mark.skipif(not hardware.has_compiler(), reason="needs g++")
def test_compiled_blocks_train_to_the_same_weights(tiny_model, tmp_path):
    torch.compiler.reset()
    weights = []
    for compiled in (False, True):
        options = dict(max_steps=3, optim="sgd", learning_rate=0.5, bf16=False, compile_blocks=compiled)
        model = tiny_model("ruqlm", max_position_embeddings=128)
        arguments = RuqLMTrainingArguments(tmp_path, **options, **QUIET)
        with torch._dynamo.config.patch(error_on_recompile=True):  # one program serves every block
            RuqLMTrainer(model, arguments, train_dataset=rows(16, 128)).train()
        weights.append(model.state_dict())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_close(*weights, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ruq-0.7m", "ruq-2m", "ruq-5m", "ruq-14m", "ruq-30m", "nano-1m"])
def test_the_recipe_learns_on_every_preset(name, tokenizer, tmp_path):
    from ruqlm_hf.data.corpus import Corpus
    from ruqlm_hf.data.stories import sample_stories

    train, held_out = Corpus.from_texts(sample_stories(400)).tokenize(tokenizer, 128)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(preset(name, vocab_size=len(tokenizer)))
    trainer = RuqLMTrainer(model, RuqLMTrainingArguments(tmp_path, max_steps=30, **QUIET), train_dataset=train)
    trainer.train()
    assert trainer.evaluate(held_out)["eval_loss"] < 4.5  # a uniform guess scores 6.2
