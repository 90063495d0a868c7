"""A run survives signals, kills, divergence and a full disk, and resumes to the same bits."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from ruqlm_cli.main import run
from ruqlm_hf.training.loop import RunTrainer


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def checkpoints(folder):
    return sorted(file.name for file in (folder / "checkpoints").glob("checkpoint-*"))


@pytest.fixture(scope="module")
def unbroken(short_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert run([*short_run, "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def at_step(monkeypatch):
    """Runs an action once, inside a given training step."""

    def arrange(step, action):
        stock, pending = RunTrainer.training_step, [action]

        def training_step(self, *args):
            if self.state.global_step + 1 == step and pending:
                pending.pop()(self)
            return stock(self, *args)

        monkeypatch.setattr(RunTrainer, "training_step", training_step)

    return arrange


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 5), (signal.SIGTERM, 8), (signal.SIGINT, 12)])
def test_a_signal_saves_and_prints_a_command_that_resumes_exactly(
    cli, short_run, unbroken, tmp_path, at_step, number, step
):
    out = tmp_path / "my run's folder"
    at_step(step, lambda _: signal.raise_signal(number))
    stopped = cli(*short_run, "--out", out, "--force")
    assert stopped.code == 128 + number
    assert checkpoints(out) == [f"checkpoint-{step}"] and not (out / "config.json").exists()
    assert "--resume" in cli(*short_run, "--out", out).err
    program, *arguments = shlex.split(stopped.err.splitlines()[-1])
    assert program == "ruqlm" and cli(*arguments).code == 0
    assert weights(out) == weights(unbroken)
    curves = [[json.loads(line) for line in (f / "metrics.jsonl").read_text().splitlines()] for f in (out, unbroken)]
    assert [(p["step"], p.get("eval_loss")) for p in curves[0]] == [(p["step"], p.get("eval_loss")) for p in curves[1]]


def test_a_lora_run_resumes_exactly(cli, stories, unbroken, tmp_path, at_step):
    command = ["train", stories, "--from", unbroken, "--lora", "--tokens", "512", "--batch-size", "2"]
    assert cli(*command, "--dropout", "0.1", "--out", tmp_path / "whole").code == 0
    at_step(3, lambda _: signal.raise_signal(signal.SIGINT))
    assert cli(*command, "--dropout", "0.1", "--out", tmp_path / "broken").code == 130
    assert cli(*command, "--out", tmp_path / "broken", "--resume").code == 0
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole") != weights(unbroken)


@pytest.mark.parametrize("stride", [17, pytest.param(2, marks=pytest.mark.slow)])
def test_the_folder_as_a_kill_would_leave_it_resumes_exactly(cli, short_run, unbroken, tmp_path, monkeypatch, stride):
    """Copies the folder just before its files are renamed, deleted or written: what `kill -9` leaves there."""
    out, moments = tmp_path / "run", []

    def copying(function):
        def call(*args, **kwargs):
            moments.append(None)
            if len(moments) % stride == 0 and out.exists():
                shutil.copytree(out, tmp_path / f"killed-{len(moments)}")
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for module, name in ((os, "rename"), (os, "replace"), (os, "rmdir"), (torch, "save")):
            patch.setattr(module, name, copying(getattr(module, name)))
        assert cli(*short_run, "--out", out, "--save-every", "0").code == 0
    killed = sorted(tmp_path.glob("killed-*"))
    assert len(killed) >= 4 and weights(out) == weights(unbroken)
    for folder in killed:
        assert len(checkpoints(folder)) <= 2  # the older goes right after the newer arrives
        assert cli(*short_run, "--out", folder, "--resume").code == 0, folder
        assert weights(folder) == weights(unbroken), folder


@pytest.mark.slow
def test_a_real_kill_resumes_exactly(short_run, unbroken, tmp_path):
    command = [sys.executable, "-m", "ruqlm_cli", *short_run, "--out", tmp_path, "--save-every", "0"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (checkpoints(tmp_path) and (tmp_path / "checkpoints/saving").exists()):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run([*command, "--resume"], check=True)
    assert weights(tmp_path) == weights(unbroken)


def test_resuming_refuses_changes_by_name(cli, short_run, stories, tmp_path, at_step):
    out = tmp_path / "run"
    at_step(2, lambda _: signal.raise_signal(signal.SIGINT))
    cli(*short_run, "--out", out)
    before = snapshot(out)
    (tmp_path / "more.txt").write_text("نص آخر", encoding="utf-8")
    changes = {"--tokens": "1k", "--seed": "1", "--learning-rate": "0.1", "--preset": "nano-1m"}
    for change, named in [([tmp_path / "more.txt"], "the data"), *(([k, v], k) for k, v in changes.items())]:
        refused = cli(*short_run, *change, "--out", out, "--resume")
        assert refused.code == 1 and named in refused.err
    assert snapshot(out) == before
    moved = shutil.copy(stories, tmp_path / "moved.jsonl")
    assert cli("train", moved, "--out", out, "--resume").code == 0


def test_a_finished_run_is_left_as_it_is(cli, short_run, unbroken):
    before = snapshot(unbroken)
    assert "--force" in cli(*short_run, "--out", unbroken).err
    again = cli(*short_run, "--out", unbroken, "--resume")
    assert again.code == 0 and "finished already" in again.err and "Held-out loss" in again.out
    assert snapshot(unbroken) == before


def test_force_keeps_the_old_model_until_the_new_one_is_whole(cli, short_run, unbroken, tmp_path, at_step):
    out = Path(shutil.copytree(unbroken, tmp_path / "run"))
    before = {file: state for file, state in snapshot(out).items() if not file.name.startswith(".")}
    at_step(4, lambda _: signal.raise_signal(signal.SIGINT))
    assert cli(*short_run, "--seed", "1", "--out", out, "--force").code == 130
    assert before.items() <= snapshot(out).items()
    assert cli(*short_run, "--out", out, "--resume").code == 0
    assert weights(out) != weights(unbroken) and not (out / "checkpoints").exists()


def test_a_file_put_in_the_folder_during_a_run_is_kept(cli, short_run, tmp_path, at_step):
    at_step(2, lambda _: (tmp_path / "notes.txt").write_text("mine"))
    assert cli(*short_run, "--out", tmp_path).code == 0
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(cli, short_run, tmp_path, at_step):
    at_step(6, lambda trainer: trainer.model.model.norm.weight.data.fill_(torch.inf))
    stopped = cli(*short_run, "--out", tmp_path, "--save-every", "0")
    assert stopped.code == 1 and "finite" in stopped.err and "checkpoint-5" in stopped.err
    assert checkpoints(tmp_path) == ["checkpoint-5"]
    assert cli("eval", tmp_path / "checkpoints/checkpoint-5", short_run[1]).code == 0
    (tmp_path / "checkpoints/checkpoint-5/optimizer.pt").write_bytes(b"")
    damaged = cli(*short_run, "--out", tmp_path, "--resume")
    assert damaged.code == 1 and "cannot resume" in damaged.err


def test_a_full_disk_during_a_save_loses_nothing(cli, short_run, unbroken, tmp_path, at_step, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        at_step(4, lambda _: patch.setattr(torch, "save", full))
        stopped = cli(*short_run, "--out", tmp_path, "--save-every", "0")
    assert stopped.code == 1 and "No space left" in stopped.err and checkpoints(tmp_path) == ["checkpoint-3"]
    assert cli(*short_run, "--out", tmp_path, "--resume").code == 0
    assert weights(tmp_path) == weights(unbroken)


RECORD_RANKS = """
import os, sys, torch
from ruqlm_cli.main import main
from ruqlm_hf.training.loop import RunTrainer

def train(self, stock=RunTrainer.train, **options):
    stock(self, **options)
    torch.save(self.model.state_dict(), f"rank-{os.environ['RANK']}.pt")

RunTrainer.train = train
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_two_processes_stay_equal_and_match_one(cli, short_run, tmp_path, free_port, launcher):
    command = [*short_run, "--dropout", "0", "--precision", "fp32", "--optimizer", "adamw", "--save-every", "0"]
    command += ["--optimizer", "muon"] * (launcher == "torchrun")
    (tmp_path / "script.py").write_text(RECORD_RANKS)
    start = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
        f"--main_process_port {free_port}",
    }[launcher].split()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", *start, "script.py", *command, "--out", "two"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count("Training the tokenizer"), done.stdout.count("Held-out loss")) == (1, 1)
    assert_close(*(torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)

    alone = cli(*command, "--device", "cpu", "--out", tmp_path / "one")
    assert alone.code == 0
    one, two = (json.loads((tmp_path / name / "run.json").read_text())["result"]["loss"] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")), rtol=0, atol=1e-4)


@pytest.fixture
def free_port():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
