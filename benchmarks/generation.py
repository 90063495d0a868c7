"""Time generation on the CPU beside stock transformers and llama.cpp, and print the tables of docs/generation.md.

python benchmarks/generation.py --llama-cpp path/to/llama.cpp/build/bin
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numba
import numpy as np
import torch
from transformers import AutoModelForCausalLM, logging, pipeline

from ruqlm_hf import export_model, load_model, preset, read_documents, train_tokenizer
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.data.tokenizer import load_tokenizer
from ruqlm_hf.decoding.text import generate_text
from ruqlm_hf.presets import PRESETS

PROMPT, NEW = 8, 256
SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.8, "top_k": 50, "eos_token_id": None}
SIZES = ["ruq-0.7m", "ruq-5m", "ruq-30m"]


class Subject:
    """One set of weights as our model, as the stock one, and as GGUF files. A preset's are random."""

    def __init__(self, name: str, scratch: Path, llama_cpp: Path | None) -> None:
        self.name, self.llama_cpp = name.rpartition("/")[2], llama_cpp
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        if name in PRESETS:
            torch.manual_seed(0)
            self.folder = str(self.scratch / "model")
            AutoModelForCausalLM.from_config(preset(name)).save_pretrained(self.folder)
            train_tokenizer(sample_stories(200)).save_pretrained(self.folder)
        else:
            self.folder = name
        self.model, self.tokenizer = load_model(self.folder), load_tokenizer(self.folder)
        self.long_prompt = min(448, self.model.config.max_position_embeddings - 32)
        self.new = min(NEW, self.model.config.max_position_embeddings - PROMPT)

    @cached_property
    def stock(self) -> Any:
        folder = export_model(self.model, "stock", self.scratch / "stock", tokenizer=self.tokenizer)
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def llama_bench(self, int8: bool, prompt: int, new: int) -> float | None:
        """Tokens a second at the best of its thread counts, with and without flash attention. It does not sample."""
        if self.llama_cpp is None:
            return None
        file = self.scratch / f"{int8}.gguf"
        if not file.exists():
            export_model(self.model, "gguf", file, tokenizer=self.tokenizer, int8=int8)
        most = torch.get_num_threads()
        threads = ",".join(str(count) for count in sorted({1, max(most // 2, 1), most}))
        repeats = 1 if self.model.num_parameters() > 1e8 else 3
        options = f"-p {prompt} -n {new} -t {threads} -fa on,off -r {repeats} -o json".split()
        output = subprocess.run([self.llama_cpp / "llama-bench", "-m", file, *options], capture_output=True, check=True)
        return max(statistics.median(run["samples_ts"]) for run in json.loads(output.stdout))


def call(model: Any, new: int, batch: int = 1, prompt: int = PROMPT, **options: Any) -> Callable[..., Any]:
    ids = torch.randint(6, 256, (batch, prompt), generator=torch.Generator().manual_seed(0))
    return partial(model.generate, ids, max_new_tokens=new, **SAMPLING | options)


def seconds(run: Callable[[], Any], budget: float = 1.0) -> float:
    """The median of as many runs as fit a budget, after one to warm up. A run of several seconds needs none."""
    times: list[float] = []
    while not times or (sum(times) < 3 * budget and (sum(times) < budget or len(times) < 4)):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def table(title: str, header: str, rows: Iterable[list[Any]]) -> None:
    print(f"\n{title}\n\n| {header} |\n|{' --- |' * (header.count('|') + 1)}")
    for row in rows:
        cells = ["-" if x is None else x if isinstance(x, str) else f"{x:,.{int(x < 100)}f}" for x in row]
        print(f"| {' | '.join(cells)} |", flush=True)


def ratio(ours: float, theirs: float | None) -> str | None:
    return None if theirs is None else f"{ours / theirs:.{1 + (ours < 2 * theirs)}f}x"


def speed(subjects: list[Subject]) -> None:
    def row(s: Subject) -> list[Any]:
        runs = call(s.model, s.new), call(s.model, s.new, int8=True), call(s.stock, s.new)
        fp32, int8, stock = (s.new / seconds(run) for run in runs)
        f32, q8 = s.llama_bench(False, 0, s.new), s.llama_bench(True, 0, s.new)
        return [s.name, fp32, stock, ratio(fp32, stock), f32, ratio(fp32, f32), int8, q8, ratio(int8, q8)]

    header = "Model | fp32 | stock | ratio | llama.cpp F32 | ratio | int8 | llama.cpp Q8_0 | ratio"
    table("Tokens a second at batch 1", header, map(row, subjects))


@numba.njit(nogil=True, fastmath=True)
def _read(array: np.ndarray, passes: int) -> float:
    total = np.float32(0)
    for _ in range(passes):
        for index in range(len(array)):
            total += array[index]
    return float(total)


def bandwidth(subjects: list[Subject]) -> None:
    def row(s: Subject) -> list[Any]:
        config, threads = s.model.config, torch.get_num_threads()
        layers = sum(weight.numel() for weight in s.model.model.layers.parameters())
        cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * (PROMPT + s.new // 2)
        size = 4 * (layers + cache) + s.model.lm_head.weight.numel()  # the head is read in int8
        shares = np.array_split(np.ones(size // 4, np.float32), threads)
        with ThreadPoolExecutor(threads) as pool:
            limit = 20 * size / seconds(lambda: list(pool.map(_read, shares, [20] * threads)))
        reached = size * s.new / seconds(call(s.model, s.new))
        return [s.name, size / 1e6, reached / 1e9, limit / 1e9, f"{reached / limit:.0%}"]

    large = [s for s in subjects if s.model.num_parameters() > 2e7]
    table("Memory bandwidth in fp32", "Model | MB a token | GB/s | GB/s of a bare sum | share", map(row, large))


def latency(subjects: list[Subject]) -> None:
    def row(s: Subject, prompt: int) -> list[Any]:
        first = partial(call, new=1, prompt=prompt)
        times = [1e3 * seconds(run, 0.3) for run in (first(s.model), first(s.model, int8=True), first(s.stock))]
        rates = [s.llama_bench(int8, prompt, 0) for int8 in (False, True)]
        return [s.name, str(prompt), *times, *(rate and 1e3 * prompt / rate for rate in rates)]

    header = "Model | Prompt | fp32 | int8 | stock | llama.cpp F32 | llama.cpp Q8_0"
    table("Milliseconds to the first token", header, (row(s, n) for s in subjects for n in (PROMPT, s.long_prompt)))


def batches(subjects: list[Subject]) -> None:
    def row(s: Subject) -> list[Any]:
        cells: list[Any] = [s.name]
        for batch in (4, 32):
            ours, stock = (batch * NEW / seconds(call(model, NEW, batch)) for model in (s.model, s.stock))
            cells += [ours, stock, ratio(ours, stock)]
        return cells

    header = "Model | batch 4 | stock | ratio | batch 32 | stock | ratio"
    table("Tokens a second in batches", header, (row(s) for s in subjects if s.name in SIZES))


def windows(subjects: list[Subject]) -> None:
    def row(s: Subject) -> list[Any]:
        past = partial(call, s.model, prompt=s.model.config.max_position_embeddings + 1)
        cells = [s.name, 8 / seconds(past(8)), *(NEW / seconds(past(NEW, window_stride=n)) for n in (32, 128))]
        with mock.patch.dict(os.environ, RUQLM_KERNEL="0"):
            return [*cells, 8 / seconds(past(8))]

    header = "Model | exact | `window_stride=32` | `window_stride=128` | exact, kernel off"
    table("Tokens a second past the context", header, (row(s) for s in subjects if s.name in SIZES))


def features(subjects: list[Subject]) -> None:
    s = next((s for s in subjects if s.name == "ruq-5m"), subjects[0])
    options: dict[str, dict[str, Any]] = {
        "greedy": {"do_sample": False},
        "`top_p=0.9`, no top-k": {"top_p": 0.9, "top_k": 0},
        "`repetition_penalty`": {"repetition_penalty": 1.2},
        "`no_repeat_ngram_size`": {"no_repeat_ngram_size": 3},
        "`output_scores`": {"output_scores": True, "return_dict_in_generate": True},
        "4 beams": {"num_beams": 4, "do_sample": False},
    }
    ways: dict[str, Callable[[Any], Any]] = {name: partial(call, new=NEW, **given) for name, given in options.items()}
    ways["`pipeline`"] = lambda model: partial(
        pipeline("text-generation", model, tokenizer=s.tokenizer, device="cpu"), "a", max_new_tokens=NEW, **SAMPLING
    )
    ways["`generate_text`, streamed"] = lambda model: partial(
        generate_text, model, s.tokenizer, "a", on_text=len, **SAMPLING
    )
    rates = ((name, [NEW / seconds(way(model)) for model in (s.model, s.stock)]) for name, way in ways.items())
    table(f"Tokens a second on {s.name}", "Call | ours | stock | ratio", ([name, *r, ratio(*r)] for name, r in rates))


def start(subjects: list[Subject]) -> None:
    s = next((s for s in subjects if s.name == "ruq-5m"), subjects[0])
    command = [sys.executable, "-m", "ruqlm_cli", "generate", s.folder, "a", "--seed", "0", "--device", "cpu"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(s.scratch / "compiled")}

    def run(arguments: list[str], **changes: str) -> Callable[[], Any]:
        return partial(subprocess.run, arguments, env=environment | changes, capture_output=True, check=True)

    runs = [run(command), run(command), run(command, RUQLM_KERNEL="0"), run([sys.executable, "-c", "import ruqlm_hf"])]
    times = [seconds(each, budget) for each, budget in zip(runs, (0, 3, 3, 3), strict=True)]
    table(f"Seconds for `ruqlm generate` on {s.name}", "first ever | later | kernel off | imports alone", [times])


def _score(model: Any, rows: torch.Tensor, int8: bool) -> tuple[float, torch.Tensor]:
    """Make `generate` write given rows, and return their perplexity and the tokens that it would have chosen."""
    losses, choices = [], []

    def follow(written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        wanted = rows[:, written.shape[1]]
        losses.append(torch.nn.functional.cross_entropy(scores, wanted))
        choices.append(scores.argmax(-1))
        return torch.zeros_like(scores).scatter_(1, wanted[:, None], 1.0)

    options = {"max_length": rows.shape[1], "do_sample": False, "eos_token_id": None, "logits_processor": [follow]}
    model.generate(rows[:, :1], attention_mask=torch.ones(len(rows), 1), int8=int8, **options)
    return float(torch.stack(losses).mean().exp()), torch.stack(choices)


def quality(subjects: list[Subject], text: str) -> None:
    def row(s: Subject) -> list[Any]:
        width = min(256, s.model.config.max_position_embeddings)
        ids = s.tokenizer.encode("\n".join(islice(read_documents(text), 2000))[:200_000])[: 64 * width]
        rows = torch.tensor(ids[: len(ids) // width * width]).view(-1, width)
        (exact, first), (rounded, second) = _score(s.model, rows, False), _score(s.model, rows, True)
        agreement = float((first == second).float().mean())
        return [s.name, f"{rows.numel():,}", f"{exact:.2f}", f"{rounded / exact - 1:+.2%}", f"{agreement:.1%}"]

    header = "Model | Tokens | fp32 perplexity | int8 | same likeliest token"
    table("What int8 costs", header, (row(s) for s in subjects if s.name not in PRESETS))


def main() -> None:
    tables = {each.__name__: each for each in (speed, bandwidth, latency, batches, windows, features, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of a llama-bench that was built for this CPU")
    models = [*SIZES, "nano-1m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    parser.add_argument("--models", nargs="+", default=models, help="presets, folders or Hub ids")
    parser.add_argument("--tables", nargs="*", default=list(tables), choices=list(tables))
    parser.add_argument("--text", help="a corpus on which to compare int8 with fp32, for the trained models")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        subjects = [Subject(name, Path(scratch), arguments.llama_cpp) for name in arguments.models]
        print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
        for name in arguments.tables:
            tables[name](subjects)
        if arguments.text:
            quality(subjects, arguments.text)


if __name__ == "__main__":
    main()
