"""Scoring, forward passes, beams, stock Trainer steps and start-up, each against stock Llama of the same shape."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

from ruqlm_hf import RuqLMForCausalLM, evaluate_model, export_model, preset, read_documents, train_tokenizer
from ruqlm_hf.training.hardware import keep_freed_memory


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(label: str, stock: Callable[[], object], ours: Callable[[], object], rounds: int) -> None:
    """The best of alternating rounds."""
    theirs, mine = map(min, zip(*((seconds(stock), seconds(ours)) for _ in range(rounds)), strict=True))
    print(f"| {label} | {theirs * 1e3:,.1f} ms | {mine * 1e3:,.1f} ms | {theirs / mine:.2f}x |", flush=True)


@torch.inference_mode()
def plain_scoring(model: Any, tokenizer: Any, file: Path) -> float:
    nats = 0.0
    for line in file.read_text(encoding="utf-8").splitlines():
        ids = torch.tensor([[*tokenizer.encode(json.loads(line)["text"]), tokenizer.eos_token_id]])
        for start in range(0, ids.shape[1] - 1, 512):
            window = ids[:, start : start + 513]
            nats += model(window, labels=window, use_cache=False).loss.item() * (window.shape[1] - 1)
    return nats


def stock_steps(model: Any, folder: Path) -> None:
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8192, (24, 128))]
    args = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = Trainer(model, args, train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="long documents; the short ones are their first 12 words")
    parser.add_argument("--presets", nargs="+", default=["ruq-0.7m", "ruq-5m", "ruq-30m"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    documents = list(islice(read_documents(options.data), 300))
    tokenizer = train_tokenizer(documents)
    keep_freed_memory()  # the peer gains from our allocator settings too

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = {"short": [" ".join(text.split()[:12]) for text in documents], "long": documents[:6]}
        for kind, chosen in texts.items():
            (folder / f"{kind}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in chosen))
        print("| Job | Stock Llama | Ours | Speed-up |\n| --- | --- | --- | --- |")
        for size in options.presets:
            ours = RuqLMForCausalLM(preset(size)).eval()
            ours.save_pretrained(folder / size)
            export_model(folder / size, "stock", folder / f"{size}-stock")
            stock = LlamaForCausalLM.from_pretrained(folder / f"{size}-stock")
            for kind in texts:
                file = folder / f"{kind}.jsonl"
                scoring = partial(evaluate_model, ours, file, tokenizer=tokenizer)
                compare(
                    f"{size}: eval, {kind}", partial(plain_scoring, stock, tokenizer, file), scoring, options.rounds
                )
            with torch.inference_mode():
                for shape, rounds in (((1, 16), 30), ((2, 512), 2 * options.rounds)):
                    ids = torch.randint(8192, shape)
                    compare(
                        f"{size}: forward, {shape[0]} x {shape[1]}", partial(stock, ids), partial(ours, ids), rounds
                    )
            padded = {"input_ids": torch.randint(3, 8192, (2, 8)), "attention_mask": torch.ones(2, 8, dtype=torch.long)}
            padded["attention_mask"][0, :3] = 0
            beams = dict(num_beams=4, do_sample=False, min_new_tokens=24, max_new_tokens=24, **padded)
            searches = (partial(model.generate, **beams) for model in (stock, ours))
            compare(f"{size}: 4 beams, 2 padded rows", next(searches), next(searches), 2 * options.rounds)
            steps = (partial(stock_steps, model, folder) for model in (stock, ours))
            compare(f"{size}: 3 stock Trainer steps", next(steps), next(steps), options.rounds)

    for words in (["--help"], ["train", "--wrong-flag"], ["generate", "./no/such/model"]):
        call = partial(subprocess.run, [sys.executable, "-m", "ruqlm_cli", *words], capture_output=True)
        print(f"ruqlm {' '.join(words)}: {min(seconds(call) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
