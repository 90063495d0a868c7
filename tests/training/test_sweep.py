"""`ruqlm sweep`."""

import json
import signal

import pytest

from ruqlm_hf import load_model
from ruqlm_hf.training import preparation, sweep
from ruqlm_hf.training.diversity import repeated_rate, type_token_ratio
from ruqlm_hf.training.loop import RunTrainer


def test_variety_is_counted_as_by_hand():
    assert type_token_ratio(["a b a", "c"]) == 3 / 4
    assert type_token_ratio([" ".join(str(i % 20) for i in range(250))]) == 0.2
    assert repeated_rate(["a b c d e a b c d e", "a b c d e"]) == 1 / 7
    assert type_token_ratio([""]) == repeated_rate([""]) == 0


def test_a_power_law_is_recovered_from_three_points_and_not_from_two():
    sizes = [1e5, 1e6, 1e7]
    assert sweep.fit_power_law(sizes, [9 * n**-0.07 for n in sizes]) == pytest.approx({"scale": 9, "exponent": -0.07})
    assert sweep.fit_power_law(sizes[:2], [5, 4]) is None


def test_a_sweep_resumes_where_it_stopped_and_reports_every_model(cli, stories, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "_SAMPLES", 2)
    stock, steps = RunTrainer.training_step, []

    def training_step(self, *args):
        steps.append(self.model.config.model_type)
        if len(steps) in (3, 7):
            signal.raise_signal(signal.SIGINT)
        return stock(self, *args)

    monkeypatch.setattr(RunTrainer, "training_step", training_step)
    command = ["sweep", stories, "--presets", "ruq-0.7m, nano-1m", "--tokens", "1024", "--batch-size", "1"]
    assert cli(*command, "--out", tmp_path).code == 130
    assert "--tokens" in cli(*command, "--tokens", "2k", "--out", tmp_path).err
    done = cli(*command, "--out", tmp_path)
    assert done.code == 0 and steps == ["ruqlm"] * 2 + ["nanoslm"] * 4

    results = json.loads((tmp_path / "results.json").read_text())
    for row in results["models"]:
        assert row["parameters"] == load_model(tmp_path / row["preset"]).num_parameters()
        assert f"| {row['preset']} | {row['parameters']:,} |" in done.out
    assert 0 < results["held_out"]["type_token_ratio"] <= 1
    assert done.out.strip() in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "ruq-0.7m/tokenizer.json").read_bytes() == (tmp_path / "nano-1m/tokenizer.json").read_bytes()
    curve = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert {point["preset"] for point in curve if point["tokens"] == 1024} == {"ruq-0.7m", "nano-1m"}
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")

    old = {file: file.read_bytes() for file in tmp_path.rglob("[!.]*") if file.is_file()}
    other = ["sweep", "--presets", "ruq-0.7m", "--tokens", "1024", "--batch-size", "1", "--out", tmp_path]
    monkeypatch.setattr(preparation, "_SAMPLE_STORIES", 24)
    assert cli(*other, "--force").code == 130
    assert {file: file.read_bytes() for file in old} == old
    assert cli(*other).code == 0 and len(steps) == 8
    assert sorted(file.name for file in tmp_path.iterdir() if file.is_dir()) == ["ruq-0.7m", "tokenizer"]
    assert "synthetic" in (tmp_path / "ruq-0.7m/README.md").read_text(encoding="utf-8")


def test_a_sweep_never_takes_over_another_folder(cli, stories, trained):
    assert "--force" in cli("sweep", stories, "--out", trained).err
    assert "ruq-9m" in cli("sweep", stories, "--presets", "ruq-9m", "--out", trained).err
