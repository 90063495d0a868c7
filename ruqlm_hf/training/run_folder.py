"""A run's folder while it trains: what it was started with, and the checkpoints from which it resumes."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.trainer_utils import get_last_checkpoint

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.outputs import check_folder, record, remove, staged_file, sync

from ..data.tokenizer import save_tokenizer
from .settings import Plan, Settings, flag

RUN, METRICS = "run.json", "metrics.jsonl"
FORMAT = 1


class RunFolder:
    """All that is unfinished lies under `checkpoints/`, so a model that --force will replace stays whole till then."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self.tokenizer, self.saving = self.checkpoints / "tokenizer", self.checkpoints / "saving"
        self._best = self.checkpoints / "best.safetensors"
        self.metrics = (self.checkpoints if (path / "config.json").exists() else path) / METRICS

    def earlier_run(self, resume: bool, force: bool) -> dict[str, Any] | None:
        """The stored run to resume, or None to start one. A finished run has a `result`."""
        unfinished = (self.checkpoints / RUN).exists()
        for file in (self.checkpoints / RUN, *[self.path / RUN] * (not force)) if resume else ():
            if file.exists():
                return read_run(file)
        if unfinished and not force:
            raise RuqLMError(f"{self.path} holds an unfinished run; pass --resume to go on, or --force to start again")
        barely_begun = self.checkpoints.is_dir() and not (self.path / "config.json").exists()
        check_folder(self.path, force or barely_begun)
        return None

    def begin(self, run: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> None:
        """`run.json` goes first when clearing and last when writing: without it, nothing here is resumed."""
        record(self.path, self.checkpoints.name, METRICS)
        remove(self.checkpoints / RUN)
        remove(self.checkpoints)
        save_tokenizer(tokenizer, self.tokenizer)
        sync(self.tokenizer)
        write_json(self.checkpoints / RUN, run)

    def latest(self) -> str | None:
        return get_last_checkpoint(self.checkpoints)

    def keep_saved(self, name: str) -> None:
        """Make the checkpoint under `saving` the latest, in one rename, and drop the one before."""
        sync(self.saving / name)
        if not (self.checkpoints / name).exists():
            (self.saving / name).rename(self.checkpoints / name)
        for old in (self.saving, *self.checkpoints.glob("checkpoint-*")):
            if old.name != name:
                remove(old)

    def best(self) -> tuple[float, int]:
        """The lowest held-out loss so far, and its step."""
        if not self._best.exists():
            return math.inf, 0
        with safe_open(self._best, "pt") as file:
            return float(file.metadata()["loss"]), int(file.metadata()["step"])

    def offer_best(self, weights: dict[str, Tensor], loss: float, step: int) -> None:
        if loss < self.best()[0]:
            with staged_file(self._best, force=True) as partial:
                save_file(weights, partial, {"loss": repr(loss), "step": str(step)})

    def best_weights(self) -> dict[str, Tensor]:
        return load_file(self._best)


def describe_run(settings: Settings, inputs: dict[str, str | None], plan: Plan) -> dict[str, Any]:
    """`inputs` are digests of contents, so the file names no path and a moved corpus still resumes."""
    return {"format": FORMAT, "settings": settings.given(), "inputs": inputs, "plan": asdict(plan)}


def check_unchanged(run: dict[str, Any], settings: Settings, inputs: dict[str, str | None], folder: Path) -> None:
    """Refuse to resume with other data or settings. A setting that is left out keeps its stored value."""
    way_out = "repeat the first command with --resume, or start again with --force"
    for name, digest in inputs.items():
        if digest != run["inputs"][name]:
            raise RuqLMError(f"{folder}: the {name} differs from what the run began with; {way_out}")
    stored = run["plan"] | run["settings"]
    for name, value in settings.given().items():
        if value != (before := stored.get(name, 0 if name == "seed" else None)):
            raise RuqLMError(f"{folder}: {flag(name)} was {'not given' if before is None else before}; {way_out}")


def write_json(file: Path, value: Any) -> None:
    with staged_file(file, force=True) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_run(file: Path) -> dict[str, Any]:
    try:
        run = json.loads(file.read_text(encoding="utf-8"))
        version = run["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise RuqLMError(f"{file} is damaged ({first_line(error)}); start again with --force") from error
    if version != FORMAT:
        raise RuqLMError(f"{file} has format {version}, from a newer ruqlm-hf; upgrade to resume it")
    return run
