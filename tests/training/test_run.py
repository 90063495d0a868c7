"""`ruqlm train`, from text to a folder."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ruqlm_hf import RuqLMError, evaluate_model, generate_text, load_model, load_tokenizer, train_model
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.training.settings import Settings, choose_preset, make_plan, new_config


def test_a_trained_folder_is_whole_and_names_no_local_path(trained):
    names = {file.name for file in trained.iterdir()}
    assert {"model.safetensors", "tokenizer.json", "generation_config.json", "modeling_ruqlm.py", "README.md"} < names
    assert "checkpoints" not in names
    assert (trained / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not [file for file in trained.iterdir() if str(trained.parent).encode() in file.read_bytes()]
    model = AutoModelForCausalLM.from_pretrained(trained)
    assert model.config.vocab_size == len(AutoTokenizer.from_pretrained(trained)) < 8192
    assert model.config.use_cache and model.dtype == torch.float32
    curve = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    losses = [point["eval_loss"] for point in curve if "eval_loss" in point]
    assert losses[-1] < min(losses[0], 1.5)


def test_the_model_writes_stories_that_end_by_themselves(trained):
    model, tokenizer = load_model(trained), load_tokenizer(trained)
    known = set(re.findall(r"\w+", " ".join(sample_stories(1500))))
    for seed in range(3):
        torch.manual_seed(seed)
        ids = model.generate(torch.tensor([[1]]), max_new_tokens=300)[0]
        words = re.findall(r"\w+", tokenizer.decode(ids, skip_special_tokens=True))
        assert ids[-1] == tokenizer.eos_token_id
        assert len(words) > 30 and sum(word in known for word in words) > 0.95 * len(words)


def test_the_command_says_what_it_chose_and_reports_the_saved_models_loss(cli, stories, tmp_path):
    (tmp_path / "held.jsonl").write_text(json.dumps({"text": sample_stories(1, seed=5)[0] + " Zzz" * 20}))
    out = tmp_path / "model"
    done = cli("train", stories, "--validation", tmp_path / "held.jsonl", "--tokens", "2k", "--out", out)
    assert done.code == 0
    assert re.search(r"ruq-0.7m.*Plan: 2.05k tokens.*about \d+ s.*tokens/s.*left", done.err, re.DOTALL)
    assert f"Held-out loss: {evaluate_model(out, tmp_path / 'held.jsonl').loss:.3f}" in done.out
    assert "Sample:" in done.out
    assert not [token for token in load_tokenizer(out).get_vocab() if "Zz" in token]


def test_an_overfitted_run_says_so_and_keeps_its_best_model(cli, tmp_path):
    for name, text in zip(("train.txt", "held.txt"), sample_stories(2), strict=True):
        (tmp_path / name).write_text(text, encoding="utf-8")
    options = ["--validation", tmp_path / "held.txt", "--tokens", "6k", "--context", "512", "--batch-size", "1"]
    options += ["--preset", "nano-1m", "--dropout", "0", "--precision", "fp32", "--lr", "0.01"]
    done = cli("train", tmp_path / "train.txt", *options, "--out", tmp_path / "model")
    assert "overfitted" in done.err
    curve = [json.loads(line) for line in (tmp_path / "model/metrics.jsonl").read_text().splitlines()]
    losses = [point["eval_loss"] for point in curve if "eval_loss" in point]
    assert evaluate_model(tmp_path / "model", tmp_path / "held.txt").loss == pytest.approx(min(losses), rel=1e-5)
    assert min(losses) < losses[-1]


@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning_teaches_an_answer_that_ends(cli, trained, tmp_path, lora):
    questions = [story[:40] for story in sample_stories(60, seed=3)]
    records = [
        {"instruction": f"{i} {text}", "input": "", "output": "كان يا ما كان"} for i, text in enumerate(questions)
    ]
    (tmp_path / "chats.json").write_text(json.dumps(records))
    options = ["--from", trained, "--tokens", "12k", "--context", "64", "--batch-size", "2", *["--lora"] * lora]
    assert cli("train", tmp_path / "chats.json", *options, "--out", tmp_path / "tuned").code == 0
    model, base = load_model(tmp_path / "tuned"), load_model(trained)
    chat = [{"role": "user", "content": "7 قصة"}]
    assert generate_text(model, load_tokenizer(tmp_path / "tuned"), chat, temperature=0) == "كان يا ما كان"
    assert torch.equal(model.model.embed_tokens.weight, base.model.embed_tokens.weight) == lora
    assert load_tokenizer(tmp_path / "tuned").get_vocab() == load_tokenizer(trained).get_vocab()


def test_fine_tuning_that_only_harms_keeps_the_starting_model(cli, stories, trained, tmp_path):
    done = cli("train", stories, "--from", trained, "--lr", "3", "--tokens", "1k", "--out", tmp_path)
    assert done.code == 0 and "diverged" in done.err and "unchanged" in done.err
    torch.testing.assert_close(load_model(tmp_path).state_dict(), load_model(trained).state_dict(), rtol=0, atol=0)


def test_an_empty_list_of_files_is_not_taken_for_the_sample(tmp_path):
    with pytest.raises(RuqLMError):
        train_model([], tmp_path)


def test_a_given_tokenizer_is_used(stories, trained, tmp_path):
    train_model(stories, tmp_path, tokenizer=trained, tokens=64.0, context=32, progress=False)
    assert load_tokenizer(tmp_path).get_vocab() == load_tokenizer(trained).get_vocab()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--preset", "ruq-6m"], "ruq-5m"),
        (["--tokens", "many"], "--tokens"),
        (["--lr", "nan"], "--learning-rate"),
        (["--context", "1"], "--context"),
        (["--vocab-size", "10"], "vocabulary"),
        (["--lora"], "--from"),
        (["--from", ".", "--preset", "ruq-2m"], "--preset"),
        (["--device", "gpu"], "gpu"),
        (["--precision", "fp16", "--device", "cpu"], "fp16"),
        (["--report-to", "nowhere"], "nowhere"),
        (["--text-field", "body"], "body"),
        (["missing.txt"], "missing.txt"),
    ],
)
def test_a_wrong_flag_gets_one_line_and_leaves_nothing(cli, stories, tmp_path, flags, named):
    done = cli("train", stories, *flags, "--out", tmp_path / "model")
    assert done.code != 0 and done.out == ""
    assert done.err.splitlines()[-1].startswith("error: ") and named in done.err.splitlines()[-1]
    assert not (tmp_path / "model").exists()


def test_an_empty_corpus_is_refused(cli, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n")
    done = cli("train", tmp_path / "empty.txt", "--out", tmp_path / "model")
    assert done.code == 1 and len(done.err.splitlines()) == 1 and "no text" in done.err


def test_more_text_and_a_faster_device_get_a_larger_model():
    def size(tokens, device):
        return new_config(choose_preset(Settings(), 8192, tokens, torch.device(device)), 8192, None).hidden_size

    assert size(10_000, "cpu") == size(10_000, "cuda") == 64
    assert 64 < size(10**9, "cpu") < size(10**9, "cuda") == 512


def test_a_small_corpus_bounds_the_default_budget():
    plan = make_plan(
        Settings(), "ruq-0.7m", new_config("ruq-0.7m", 8192, None), 100, 512, torch.device("cpu"), 1, False
    )
    assert 4 <= plan.passes <= 20


@pytest.fixture(autouse=True)
def _no_gpu_needed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
