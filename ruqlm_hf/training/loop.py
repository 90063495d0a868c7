"""The trainer behind `train_model`: a fixed order of rows, held-out checks, and checkpoints that survive a kill."""

import math
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.outputs import remove

from ..data.rows import TokenRows
from ..models.loss import next_tokens
from .evaluation import total_loss
from .run_folder import RunFolder
from .trainer import RuqLMTrainer

Row = dict[str, Tensor]


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which can be resumed."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.signal = number


class Passes(Dataset[Row]):
    """`count` rows, from as many shuffled passes as it takes. Batches are then the same for any number of processes."""

    def __init__(self, rows: TokenRows, count: int, seed: int) -> None:
        self.rows, self.count, self.seed = rows, count, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Row:
        number, place = divmod(index, len(self.rows))
        return self.rows[int(_order(len(self.rows), self.seed, number)[place])]


@lru_cache(maxsize=2)
def _order(size: int, seed: int, number: int) -> np.ndarray:
    return np.random.default_rng([seed, number]).permutation(size)


def rows_loss(model: Any, rows: TokenRows, indices: np.ndarray) -> tuple[float, int]:
    """The summed loss of some rows, and the number of tokens scored."""
    size = max((2048 if model.device.type == "cpu" else 32768) // rows.context, 1)

    def batches() -> Iterator[Row]:
        for start in range(0, len(indices), size):
            batch = default_collate([rows[int(index)] for index in indices[start : start + size]])
            batch["shift_labels"] = next_tokens(batch.pop("labels"))
            yield batch

    return total_loss(model, batches())


class RunTrainer(RuqLMTrainer):
    def __init__(self, folder: RunFolder, held_out: TokenRows, checked_rows: int, save_every: float, **kwargs: Any):
        self.stopper = _Stopper(save_every)
        kwargs["callbacks"] = [self.stopper, *kwargs["callbacks"]]
        super().__init__(eval_dataset=held_out, data_collator=default_collate, **kwargs)
        self.remove_callback(PrinterCallback)
        self.folder, self.held_out = folder, held_out
        self.checked = np.linspace(0, len(held_out) - 1, min(checked_rows, len(held_out))).round().astype(int)

    def run(self) -> None:
        """Train from the latest checkpoint to the end, and leave the best weights in the model."""
        latest = self.folder.latest()
        try:
            with self.stopper.listening():
                self.train(resume_from_checkpoint=latest)
        except (EOFError, UnpicklingError, SafetensorError, RuntimeError, ValueError) as error:
            if latest is None or self.stopper.stepped or isinstance(error, RuqLMError):
                raise
            raise RuqLMError(f"cannot resume from {latest} ({first_line(error)}); start again with --force") from error
        if self.stopper.signal:
            raise Interrupted(f"Stopped at step {self.state.global_step:,}, and saved.", self.stopper.signal)
        if self.args.should_save:
            self.model.load_state_dict(self.folder.best_weights(), strict=False)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """The loss on the same held-out rows each time. It draws no random number, so it cannot change the run."""
        share = self.checked[self.args.process_index :: self.args.world_size]
        with torch.compiler.set_stance("force_eager"):  # a few passes would not repay compiling for their shapes
            sums = torch.tensor(rows_loss(self.model, self.held_out, share), dtype=torch.float64)
        nats, tokens = self.accelerator.reduce(sums.to(self.args.device)).tolist()
        metrics = {"eval_loss": nats / tokens}
        self.log(metrics)
        if self.args.should_save:
            trained = {name: weight.detach() for name, weight in self.model.named_parameters() if weight.requires_grad}
            with _saving(self.folder):
                self.folder.offer_best(trained, metrics["eval_loss"], self.state.global_step)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if not all(math.isfinite(logs.get(key, 0)) for key in ("loss", "eval_loss")):
            raise self._divergence()
        super().log(logs, start_time)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise self._divergence()
        with _saving(self.folder):
            if self.args.should_save:
                remove(self.folder.saving)
            self.accelerator.wait_for_everyone()
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                name = f"checkpoint-{self.state.global_step}"
                shutil.copytree(self.folder.tokenizer, self.folder.saving / name, dirs_exist_ok=True)
                self.folder.keep_saved(name)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.folder.saving)

    def _divergence(self) -> RuqLMError:
        kept = f"; the last good checkpoint is {latest}" if (latest := self.folder.latest()) else ""
        return RuqLMError(
            f"the loss stopped being finite by step {self.state.global_step:,}{kept}; "
            "train again with a lower --learning-rate"
        )


@contextmanager
def _saving(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:  # a full disk, as each writer reports it
        raise RuqLMError(
            f"cannot save a checkpoint in {folder.checkpoints} ({first_line(error)}); make room, then add --resume"
        ) from error


class _Stopper(TrainerCallback):
    """Between steps, saves by the first process's clock, and saves and stops once any process has had a signal."""

    def __init__(self, save_every: float) -> None:
        self.save_every, self.saved_at, self.signal = save_every, time.monotonic(), 0
        self.stepped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise Interrupted("Stopped at once; the last checkpoint is kept.", number)
        self.signal = number

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        due = state.is_world_process_zero and time.monotonic() - self.saved_at >= self.save_every
        stop = self.signal  # read once: a signal that comes during the exchange waits for the next step
        if args.world_size > 1:
            flags = torch.tensor([due, stop], device=args.device)
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
            due, stop = flags.tolist()
            self.signal = self.signal or stop
        control.should_save, self.stepped = bool(due or stop) or state.global_step == state.max_steps, True
        control.should_training_stop |= bool(stop)

    def on_save(self, *_: Any, **__: Any) -> None:
        self.saved_at = time.monotonic()
