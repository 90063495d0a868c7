"""Show a run's progress, and keep its curve."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from transformers import TrainerCallback, TrainerState

logger = logging.getLogger(__name__)

Curve = list[dict[str, Any]]


def short_count(number: float) -> str:
    """1,234,567 as 1.23M."""
    size, unit = next(
        (size, unit) for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= size or not unit
    )
    return f"{float(f'{number / size:.3g}'):g}{unit}"


def short_time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def write_curve(file: Path, curve: Curve, mode: str = "w") -> None:
    with file.open(mode, encoding="utf-8") as handle:
        handle.writelines(json.dumps(point) + "\n" for point in curve)


class Reporter(TrainerCallback):
    """A bar on a terminal, and a line at each held-out check elsewhere. Every logged point goes to `metrics`."""

    def __init__(self, metrics: Path, step_tokens: int, show: bool) -> None:
        self.metrics, self.step_tokens, self.show = metrics, step_tokens, show
        self.curve: Curve = []
        console = Console(stderr=True)
        columns = BarColumn(bar_width=16), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=console, disable=not (show and console.is_terminal), refresh_per_second=2)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.curve = [point for point in state.log_history if "tokens" in point]  # a resumed run's past
        self.latest = {key: value for point in self.curve for key, value in point.items()}
        self.earlier_seconds = self.latest.get("seconds", 0.0)
        self.first_step, self.began = state.global_step, time.monotonic()
        write_curve(self.metrics, self.curve)
        self.task = self.bar.add_task("starting", total=state.max_steps, completed=state.global_step)
        self.bar.start()

    def on_log(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        point = state.log_history[-1]
        if not point.keys() & {"loss", "eval_loss"}:
            return
        elapsed = time.monotonic() - self.began
        point.pop("epoch", None)
        point |= {"tokens": state.global_step * self.step_tokens, "seconds": round(self.earlier_seconds + elapsed, 2)}
        self.curve.append(point)
        self.latest |= point
        write_curve(self.metrics, [point], "a")

        if state.global_step == self.first_step:  # the check of a model that is about to be fine-tuned
            return
        pace = (state.global_step - self.first_step) / elapsed
        names = {"loss": "loss", "eval_loss": "held-out"}
        parts = [f"{name} {self.latest[key]:.3f}" for key, name in names.items() if key in self.latest]
        parts += [f"{short_count(pace * self.step_tokens)} tokens/s"]
        parts += [f"{short_time((state.max_steps - state.global_step) / pace)} left"]
        self.bar.update(self.task, completed=state.global_step, description="  ".join(parts))
        if self.show and self.bar.disable and "eval_loss" in point:
            logger.info(f"{state.global_step / state.max_steps:4.0%}  {'  '.join(parts)}")

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
