"""A drop-in `Trainer` that computes the same loss faster, and follows `RuqLMTrainingArguments` where given them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, get_wsd_schedule
from transformers.trainer_utils import has_length

from ruqlm_base.errors import RuqLMError

from ..models.loss import IGNORED
from .arguments import RuqLMTrainingArguments
from .attention import BLOCK, blockwise
from .evaluation import is_language_model
from .hardware import fast_dtype, keep_freed_memory
from .muon import Muon, split_parameters

Batch = dict[str, Any]

_PIECE_TOKENS = 2048  # on a CPU, a larger pass is no faster and only takes memory
_PER_TOKEN = {"input_ids", "attention_mask", "position_ids", "labels", "shift_labels"}


class RuqLMTrainer(Trainer):
    """Takes the arguments of `Trainer`. Plain `TrainingArguments` are honoured as given; none means our recipe."""

    args: Any
    control: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **kwargs: Any) -> None:
        super().__init__(model, args or RuqLMTrainingArguments(), *others, **kwargs)
        self._muon = self._filled = False
        self._follow_recipe()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_recipe()  # the dataset may have been attached since
        return super().train(*args, **kwargs)

    def _follow_recipe(self) -> None:
        if self._filled or not isinstance(self.args, RuqLMTrainingArguments) or self.train_dataset is None:
            return
        self.args, self._filled = self.args.filled(self.model, *self._measure_dataset()), True
        self._train_batch_size = self.args.train_batch_size
        self._muon = self.args.muon and self.optimizer is None and not self.optimizer_cls_and_kwargs
        sharded = self.is_fsdp_enabled or self.args.fsdp or self.is_distributed_loading_by_transformers
        if self._muon and (sharded or self.is_deepspeed_enabled):
            engine = "DeepSpeed" if self.is_deepspeed_enabled else "FSDP"
            raise RuqLMError(f"Muon needs whole matrices, which {engine} splits; use DDP, or pass muon=False")

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self._muon and self.optimizer is None:
            args = self.args
            matrices, embeddings, vectors = split_parameters(self.model if model is None else model)
            groups = [
                {"params": matrices, "muon": True, "lr": args.learning_rate, "weight_decay": args.weight_decay},
                {"params": embeddings, "lr": args.embedding_learning_rate, "weight_decay": args.embedding_weight_decay},
                {"params": vectors, "lr": args.learning_rate / 2},
            ]
            groups = [group for group in groups if group["params"]]
            bf16 = args.bf16 and fast_dtype(args.device) == torch.bfloat16
            self.optimizer = Muon(groups, 0.9, (args.adam_beta1, args.adam_beta2), args.adam_epsilon, bf16)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        share = getattr(self.args, "decay_share", 1)
        if self.lr_scheduler is None and self.args.lr_scheduler_type == "linear" and share < 1:
            warmup = min(self.args.get_warmup_steps(num_training_steps), num_training_steps - 1)
            decay = min(max(round(share * num_training_steps), 1), num_training_steps - warmup)
            self.lr_scheduler = get_wsd_schedule(
                optimizer or self.optimizer, warmup, decay, num_training_steps, decay_type="linear"
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.device.type == "cpu":
            keep_freed_memory()
        self._language_model = self._find_language_model()
        wanted = self._language_model is not None and getattr(self.args, "compile_blocks", False)
        with _compiled_blocks(self._language_model) if wanted else nullcontext():
            return super()._inner_training_loop(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if not self._can_fuse(inputs) or type(self).compute_loss is not Trainer.compute_loss:
            return super().training_step(model, inputs, num_items_in_batch)  # an override may want the logits
        *pieces, last = self._pieces(inputs) if num_items_in_batch is not None else [inputs]
        losses = []
        for piece in (*pieces, last):
            with nullcontext() if piece is last else self.accelerator.no_sync(model), self._fused(piece) as fused:
                losses.append(super().training_step(model, fused, num_items_in_batch))
        return torch.stack(losses).sum()

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        plain = prediction_loss_only and type(self).compute_loss is Trainer.compute_loss
        with self._fused(inputs) if plain and self._can_fuse(inputs) else nullcontext(inputs) as inputs:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def floating_point_ops(self, inputs: Batch) -> int:
        """As in `Trainer`, without counting the parameters again at every step."""
        ids = inputs.get("input_ids")
        return super().floating_point_ops(inputs) if ids is None else self._flops_per_token * ids.numel()

    @cached_property
    def _flops_per_token(self) -> int:
        return super().floating_point_ops({"input_ids": torch.zeros(1)})

    @cached_property
    def _language_model(self) -> Any:
        return self._find_language_model()

    def _find_language_model(self) -> Any:
        """Our causal model, from the package or from a folder's copy of the code, under any adapter; else None."""
        prompted = any(config.is_prompt_learning for config in getattr(self.model, "peft_config", {}).values())
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        return model if is_language_model(model) and not prompted else None

    def _can_fuse(self, inputs: Batch) -> bool:
        stock_loss = self.label_smoother is None and self.compute_loss_func is None
        return stock_loss and self._language_model is not None and {"input_ids", "labels"} <= set(inputs) <= _PER_TOKEN

    def _pieces(self, inputs: Batch) -> list[Batch]:
        """The batch, cut by rows into passes whose activations stay near the CPU's cache."""
        rows, length = inputs["input_ids"].shape
        step = max(_PIECE_TOKENS // length, 1)
        whole = self.args.device.type != "cpu" or self.is_deepspeed_enabled or self.args.torch_compile
        if whole or any(len(value) != rows for value in inputs.values()):
            return [inputs]
        return [{key: value[start : start + step] for key, value in inputs.items()} for start in range(0, rows, step)]

    @contextmanager
    def _fused(self, inputs: Batch) -> Iterator[Batch]:
        """The inputs for a pass that returns the loss alone, with the faster attention switched on if it applies."""
        inputs = {**inputs, "loss_only": True}
        on_cpu = self.args.device.type == "cpu" and not self.args.torch_compile
        default = self._language_model.config._attn_implementation == "sdpa"
        if on_cpu and default and inputs["input_ids"].shape[1] >= BLOCK and _mask_is_idle(inputs):
            with blockwise(self._language_model) as keywords:
                yield inputs | keywords
        else:
            yield inputs

    def _measure_dataset(self) -> tuple[int | None, int]:
        """The number of training rows, if known, and their typical length."""
        data, context = self.train_dataset, min(getattr(self.model.config, "max_position_embeddings", 512), 512)
        if not has_length(data) or not len(data):
            return None, context
        if isinstance(data, torch.utils.data.IterableDataset):
            return len(self.train_dataset), context
        rows = [data[index] for index in range(0, len(data), -(-len(data) // 64))]
        lengths = [len(row["input_ids"]) if hasattr(row, "keys") and "input_ids" in row else context for row in rows]
        return len(data), max(sum(lengths) // len(lengths), 1)


def _mask_is_idle(inputs: Batch) -> bool:
    """Padding on the right, where nothing is scored, is hidden by causality already."""
    mask = inputs.get("attention_mask")
    if mask is None:
        return True
    if mask.ndim != 2 or "shift_labels" in inputs:
        return False
    real = mask != 0
    return bool((real[:, :-1] >= real[:, 1:]).all() and (inputs["labels"][~real] == IGNORED).all())


@contextmanager
def _compiled_blocks(model: Any) -> Iterator[None]:
    """The blocks share one compiled program. It is taken off again, so that the trained model is a plain one."""
    for block in model.model.layers:
        block.compile(dynamic=False)
    try:
        yield
    finally:
        for block in model.model.layers:
            block._compiled_call_impl = None
