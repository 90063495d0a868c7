"""`TrainingArguments` in which whatever is left unset follows our recipe."""

import copy
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments

from ..models.configuration import DecoderConfig
from .hardware import compiling_pays, fast_dtype
from .recipe import DECAY_SHARE, choose_batch_tokens, choose_recipe, starting_point


class _UnsetFloat(float):
    """A stand-in that is told from a given value by its type, and so survives `dataclasses.replace`."""


class _UnsetInt(int):
    """The same, for a count."""


# These depend on the model and the data. Until `RuqLMTrainer` has seen both, they hold values that harm no model.
_UNTIL_FILLED = {
    "learning_rate": _UnsetFloat(5e-5),
    "weight_decay": _UnsetFloat(0),
    "adam_beta1": _UnsetFloat(0.9),
    "warmup_steps": _UnsetInt(0),
    "per_device_train_batch_size": _UnsetInt(8),
}
_ADAMW = "adamw_torch_fused"


def _setting(help: str) -> Any:
    return field(default=None, metadata={"help": help})


@dataclass
class RuqLMTrainingArguments(TrainingArguments):
    """A setting that is given is used as given. `None` means that the recipe chooses."""

    learning_rate: float | None = _setting("The peak rate. With Muon, that of the blocks' matrices.")
    embedding_learning_rate: float | None = _setting("With Muon, AdamW's peak rate for embeddings and heads.")
    muon: bool | None = _setting("Train the blocks' matrices with Muon. On, unless `optim` is given.")
    optim: str | None = _setting("One of transformers' optimizers, in place of Muon.")
    weight_decay: float | None = _setting("With Muon, that of the blocks' matrices.")
    embedding_weight_decay: float | None = _setting("With Muon, that of embeddings, heads and adapters.")
    adam_beta1: float | None = _setting("AdamW's momentum.")
    warmup_steps: float | None = _setting("Steps of warm-up, or their share of the run.")
    lr_scheduler_type: str | None = _setting("By default the rate holds, then falls linearly to 0.")
    decay_share: float | None = _setting("With the linear schedule, the last share of the steps in which it falls.")
    per_device_train_batch_size: int | None = _setting("Rows a step on each device.")
    bf16: bool | None = _setting("By default, on where the device is fast at it.")
    fp16: bool | None = _setting("By default, on for a GPU without bf16.")
    use_cpu: bool | None = _setting("By default, on where there is no CUDA GPU.")
    passes: float | None = _setting("Passes over the text, for the recipe, if the dataset repeats it itself.")
    compile_blocks: bool | None = _setting("Compile the blocks. By default, on for long CPU runs, given a compiler.")
    logging_nan_inf_filter: bool = False

    def __post_init__(self) -> None:
        if self.muon is None:
            self.muon = self.optim is None
        if self.decay_share is None:
            self.decay_share = DECAY_SHARE if self.lr_scheduler_type is None else 1.0
        self.optim, self.lr_scheduler_type = self.optim or _ADAMW, self.lr_scheduler_type or "linear"
        if self.use_cpu is None:
            self.use_cpu = not torch.cuda.is_available()
        if self.bf16 is None and not self.fp16:
            dtype = fast_dtype(torch.device("cpu" if self.use_cpu else "cuda"))
            self.bf16, self.fp16 = dtype == torch.bfloat16, dtype == torch.float16 and self.fp16 is None
        self.bf16, self.fp16 = bool(self.bf16), bool(self.fp16)
        self._set({name: value for name, value in _UNTIL_FILLED.items() if getattr(self, name) is None})
        super().__post_init__()

    def _set(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def filled(self, model: PreTrainedModel, rows: int | None, row_tokens: int) -> "RuqLMTrainingArguments":
        """A copy with the recipe's values, for a dataset of `rows` rows (None for a stream)."""
        args = copy.copy(self)
        unset = {name for name in _UNTIL_FILLED if isinstance(getattr(self, name), (_UnsetFloat, _UnsetInt))}
        args.muon = self.muon and self.optim == _ADAMW  # another optimizer may have been set since
        spread = self.gradient_accumulation_steps * self.world_size * max(self.n_gpu, 1)
        tokens = (rows or 1) * row_tokens * self.num_train_epochs
        if "per_device_train_batch_size" in unset:
            on_cpu = self.device.type == "cpu"
            if self.max_steps > 0:  # the budget then depends on the batch, and the batch on the budget
                tokens = self.max_steps * choose_batch_tokens(self.max_steps * 2048, on_cpu)
            wanted = min(choose_batch_tokens(tokens, on_cpu, bool(args.muon)) / row_tokens, (rows or math.inf) / 4)
            args.per_device_train_batch_size = max(round(wanted / spread), 1)
        batch_tokens = (args.per_device_train_batch_size or 1) * spread * row_tokens
        if self.max_steps > 0:
            tokens = self.max_steps * batch_tokens
        passes = self.passes or (tokens / (rows * row_tokens) if rows else 1.0)
        return args._follow_recipe(model, unset, tokens, batch_tokens, passes)

    def _follow_recipe(
        self, model: PreTrainedModel, unset: set[str], tokens: float, batch_tokens: int, passes: float
    ) -> "RuqLMTrainingArguments":
        start, config = starting_point(model), model.config
        recipe = choose_recipe(config.hidden_size, tokens, batch_tokens, passes, start, bool(self.muon))
        self._set({name: value for name, value in asdict(recipe).items() if name in unset})
        if self.embedding_learning_rate is None:  # a given rate moves both
            share = (self.learning_rate or 0) / recipe.learning_rate
            self.embedding_learning_rate = share * recipe.embedding_learning_rate
        if self.embedding_weight_decay is None:
            given = "weight_decay" not in unset
            self.embedding_weight_decay = self.weight_decay if given else recipe.embedding_weight_decay
        if self.compile_blocks is None:
            dtype = torch.bfloat16 if self.bf16 else torch.float32
            ours = isinstance(config, DecoderConfig) and start != "adapter" and not self.torch_compile
            self.compile_blocks = ours and compiling_pays(config, tokens, self.device, dtype)
        return self
