"""Time reading, tokenising and packing against bare `tokenizers`, or measure how they scale.

python benchmarks/data.py speed CORPUS
python benchmarks/data.py scale CORPUS [--times 10] [--one-line]
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ruqlm_hf.data.corpus import Corpus
from ruqlm_hf.data.reader import read_documents
from ruqlm_hf.data.tokenizer import train_tokenizer

CONTEXT = 512


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bare(backend: Tokenizer, texts: list[str]) -> None:
    """The library's quickest call on all cores, with the text already in memory and the ids thrown away."""
    step = max(len(texts) * 2_000_000 // sum(map(len, texts)), 1)
    for start in range(0, len(texts), step):
        for encoding in backend.encode_batch_fast(texts[start : start + step]):
            encoding.ids  # noqa: B018


def ours(tokenizer: PreTrainedTokenizerFast, file: Path) -> None:
    """From a file to rows, with an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["RUQLM_CACHE"]:
        Corpus.from_sources(file).tokenize(tokenizer, CONTEXT)


def speed(source: str, folder: Path, rounds: int, shapes: list[str]) -> None:
    documents = list(read_documents(source))
    tokenizer = train_tokenizer(documents[:: max(len(documents) // 500, 1)])
    lines = list(islice((line for text in documents for line in text.split("\n") if line.strip()), 60_000))
    pairs = [lines[start : start + 2] for start in range(0, len(lines) - 1, 2)]
    cases = {
        "documents": (documents, [{"text": text} for text in documents]),
        "small": (documents[:100], [{"text": text} for text in documents[:100]]),
        "lines": (lines, [{"text": line} for line in lines]),
        "chats": (lines, [{"instruction": asked, "output": answer} for asked, answer in pairs]),
    }
    print(f"{'input':10} {'MB':>6} {'texts':>7} {'bare s':>7} {'ours s':>7} {'ours/bare':>9}")
    for name in shapes:
        texts, records = cases[name]
        file = folder / f"{name}.jsonl"
        file.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
        times = []
        for _ in range(rounds):
            backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())  # with its word cache cold, like ours
            times.append((seconds(lambda: bare(backend, texts)), seconds(lambda: ours(tokenizer, file))))  # noqa: B023
        peer, own = map(min, zip(*times, strict=True))
        size = sum(len(text.encode()) for text in texts) / 1e6
        print(f"{name:10} {size:6.1f} {len(texts):7} {peer:7.2f} {own:7.2f} {own / peer:9.2f}", flush=True)


def scale(source: str, folder: Path, times: int, one_line: bool) -> None:
    file = folder / ("corpus.txt" if one_line else "corpus.jsonl")
    with file.open("w", encoding="utf-8") as out:
        for copy in range(times):
            for text in read_documents(source):
                text = f"{copy} {text}"  # so that the copies are not duplicates
                out.write(
                    " ".join(text.split()) + " " if one_line else json.dumps({"text": text}, ensure_ascii=False) + "\n"
                )
    os.environ["RUQLM_CACHE"] = str(folder)
    clock = time.process_time()

    def report(step: str) -> None:
        nonlocal clock
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{step:44} {time.process_time() - clock:6.1f} s of CPU, peak {peak / 1e6:,.0f} MB", flush=True)
        clock = time.process_time()

    report("imports")
    corpus = Corpus.from_sources(file)
    report(f"read and split {corpus.bytes / 1e6:.0f} MB, {corpus.documents:,} documents")
    tokenizer = train_tokenizer(corpus.tokenizer_texts())
    report("train the tokenizer")
    train, valid = corpus.tokenize(tokenizer, CONTEXT)
    report(f"tokenise {train.tokens:,} + {valid.tokens:,} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["speed", "scale"])
    parser.add_argument("corpus")
    parser.add_argument("--rounds", type=int, default=3, help="speed: the best of this many")
    parser.add_argument("--shapes", default="documents,small,lines,chats", help="speed: which inputs to time")
    parser.add_argument("--times", type=int, default=1, help="scale: copies of the corpus")
    parser.add_argument("--one-line", action="store_true", help="scale: as a text file with no line break")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.mode == "speed":
            speed(args.corpus, Path(folder), args.rounds, args.shapes.split(","))
        else:
            scale(args.corpus, Path(folder), args.times, args.one_line)


if __name__ == "__main__":
    main()
