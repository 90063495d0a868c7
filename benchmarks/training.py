"""Training on a CPU against stock Llama in the stock Trainer: time to a loss, tokens a second, and peak memory."""

import argparse
import math
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from ruqlm_cli.options import count
from ruqlm_hf import RuqLMForCausalLM, RuqLMTrainer, RuqLMTrainingArguments, preset, train_tokenizer
from ruqlm_hf.data.corpus import Corpus
from ruqlm_hf.data.rows import TokenRows
from ruqlm_hf.data.tokenizer import load_tokenizer, save_tokenizer
from ruqlm_hf.training.hardware import fast_dtype, keep_freed_memory
from ruqlm_hf.training.loop import Passes
from ruqlm_hf.training.recipe import DECAY_SHARE, WARMUP_SHARE, choose_batch_tokens

CONTEXT = 512
SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps")


@dataclass
class Run:
    model: Any
    seconds: float
    step_seconds: float


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ticks.append(time.perf_counter())


def unpacked(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Stock Llama is fastest without `position_ids`, which would make it build a mask."""
    return {key: value for key, value in default_collate(rows).items() if key != "position_ids"}


def train(
    side: str, name: str, rows: TokenRows, tokens: int, batch: int, rate: float = 1e-3, bf16: bool = False
) -> Run:
    """`side` is "stock", "adamw" (our model and trainer on the stock side's arguments) or "recipe"."""
    torch.manual_seed(0)
    config, steps, clock = preset(name), math.ceil(tokens / (batch * CONTEXT)), Clock()
    shape = LlamaConfig(**{key: getattr(config, key) for key in SHAPE}, tie_word_embeddings=True)
    model = LlamaForCausalLM(shape) if side == "stock" else RuqLMForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        shared: dict[str, Any] = dict(output_dir=folder, max_steps=steps, per_device_train_batch_size=batch, bf16=bf16)
        shared |= dict(use_cpu=True, save_strategy="no", disable_tqdm=True, train_sampling_strategy="sequential")
        schedule = dict(num_decay_steps=round(DECAY_SHARE * steps), decay_type="linear")
        adamw = dict(learning_rate=rate, weight_decay=0.1, warmup_steps=WARMUP_SHARE, lr_scheduler_kwargs=schedule)
        args = (
            RuqLMTrainingArguments(**shared)
            if side == "recipe"
            else TrainingArguments(**shared, **adamw, lr_scheduler_type="warmup_stable_decay")
        )
        kind, collate = (Trainer, unpacked) if side == "stock" else (RuqLMTrainer, default_collate)
        trainer = kind(model, args, collate, Passes(rows, steps * batch, seed=0), callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        began = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
    return Run(model, seconds, statistics.median(b - a for a, b in zip(clock.ticks, clock.ticks[1:], strict=False)))


@torch.no_grad()
def held_out_loss(model: Any, rows: TokenRows) -> float:
    """Each model reads the rows as it was trained to."""
    collate = unpacked if isinstance(model, LlamaForCausalLM) else default_collate
    batches = [collate([rows[index]]) for index in range(len(rows))]
    scored = sum(int((batch["labels"] != -100).sum()) for batch in batches)
    return sum(model.eval()(**batch, use_cache=False, num_items_in_batch=scored).loss.item() for batch in batches)


def search(rows: TokenRows, held_out: TokenRows, o: argparse.Namespace) -> None:
    """The peer's best rate and batch. Our model and trainer stand in for it, as they take AdamW's steps sooner."""
    for name, batch, rate in product(o.presets, o.batches, o.rates):
        run = train("adamw", name, rows, o.tokens, batch, rate, o.bf16)
        print(f"{name}, {batch} rows, rate {rate}: loss {held_out_loss(run.model, held_out):.3f}", flush=True)


def race(rows: TokenRows, held_out: TokenRows, o: argparse.Namespace) -> None:
    """The peer trains on its budget. We train whole runs on each of `--budgets`, until one reaches its loss."""
    keep_freed_memory()  # the peer gains from our allocator settings too
    for name in o.presets:
        peer = train("stock", name, rows, o.tokens, o.batches[0], o.rates[0], o.bf16)
        target = held_out_loss(peer.model, held_out)
        print(f"{name} stock: {o.tokens:,} tokens, loss {target:.3f}, {peer.seconds:.0f} s", flush=True)
        for tokens in o.budgets:
            ours = train("recipe", name, rows, tokens, choose_batch_tokens(tokens, True) // CONTEXT, bf16=o.bf16)
            loss = held_out_loss(ours.model, held_out)
            verdict = f"{peer.seconds / ours.seconds:.1f}x sooner" if loss <= target else "not there yet"
            print(f"{name} ours: {tokens:,} tokens, loss {loss:.3f}, {ours.seconds:.0f} s: {verdict}", flush=True)
            if loss <= target:
                break


def throughput(rows: TokenRows, _: TokenRows, o: argparse.Namespace) -> None:
    """AdamW on both sides, at 8 x 512 tokens: the median step, in the better of two alternating rounds."""
    keep_freed_memory()
    for name in o.presets:
        step, sides = 8 * CONTEXT, ("stock", "adamw") * 2
        speeds = [step / train(side, name, rows, o.steps * step, 8, bf16=o.bf16).step_seconds for side in sides]
        stock, ours = max(speeds[::2]), max(speeds[1::2])
        print(f"{name}: stock {stock:,.0f} tokens/s, ours {ours:,.0f}: {ours / stock:.2f}x", flush=True)


def peak_megabytes(side: str, name: str, rows: TokenRows, bf16: bool) -> float:
    train(side, name, rows, 3 * 32 * CONTEXT, 32, bf16=bf16)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def memory(rows: TokenRows, _: TokenRows, o: argparse.Namespace) -> None:
    """The peak of a whole fresh process, imports included, at 32 x 512 tokens."""
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for name in o.presets:
            stock, ours = (pool.apply(peak_megabytes, (side, name, rows, o.bf16)) for side in ("stock", "recipe"))
            print(f"{name}: stock {stock:,.0f} MB, ours {ours:,.0f} MB: {ours / stock:.0%}", flush=True)


def main() -> None:
    jobs = {job.__name__: job for job in (search, race, throughput, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", help="a corpus of more than --tokens tokens")
    parser.add_argument("--presets", nargs="+", default=["ruq-0.7m", "ruq-5m"])
    parser.add_argument("--tokens", type=count, default=4_000_000, help="the peer's budget")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.003, 0.0015], help="a race takes the first")
    parser.add_argument("--batches", nargs="+", type=int, default=[2, 4], help="a race takes the first")
    parser.add_argument("--budgets", nargs="+", type=count, default=[n * 250_000 for n in range(5, 17)])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--tokenizer", type=Path, default=Path("runs/benchmark-tokenizer"), help="made if missing")
    fast = fast_dtype(torch.device("cpu")) == torch.bfloat16
    parser.add_argument("--bf16", action=argparse.BooleanOptionalAction, default=fast)
    options = parser.parse_args()
    corpus = Corpus.from_sources(options.data)
    if not options.tokenizer.exists():
        save_tokenizer(train_tokenizer(corpus.tokenizer_texts()), options.tokenizer)
    jobs[options.job](*corpus.tokenize(load_tokenizer(options.tokenizer), CONTEXT), options)


if __name__ == "__main__":
    main()
