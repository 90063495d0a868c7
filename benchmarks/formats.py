"""Time converting and exporting, and measure what the exports cost in perplexity and speed.

python benchmarks/formats.py times [--preset ruq-30m]
python benchmarks/formats.py quality MODEL DATA
python benchmarks/formats.py onnx-speed [--preset ruq-5m]
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModelForCausalLM, DynamicCache

from ruqlm_hf import convert_checkpoint, export_model, load_model, preset, read_documents, train_tokenizer
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.data.tokenizer import load_tokenizer, save_tokenizer

Cache = dict[str, np.ndarray]


def save_fresh_model(name: str, folder: Path) -> Path:
    """A preset with random weights, and a tokenizer as large as its vocabulary."""
    config, letters = preset(name), np.array([*"ابتثجحخدذرزسشصضطظعغفقكلمنهوي      "])
    noise = "".join(np.random.default_rng(0).choice(letters, 400_000))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(train_tokenizer([*sample_stories(100), noise], config.vocab_size), folder)
    return folder


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def times(name: str, scratch: Path) -> None:
    """Each job's first call, which pays for what it imports, and the median of three. `onnx_speed` times ONNX."""
    model = save_fresh_model(name, scratch / "model")
    export = partial(export_model, model, force=True)
    jobs = {
        "export native": partial(export, "native", scratch / "run.pt"),
        "export stock": partial(export, "stock", scratch / "stock"),
        "export gguf": partial(export, "gguf", scratch / "f32.gguf"),
        "export gguf --int8": partial(export, "gguf", scratch / "q8.gguf", int8=True),
        "convert native": partial(convert_checkpoint, scratch / "run.pt", scratch / "a", tokenizer=model, force=True),
        "convert Llama": partial(convert_checkpoint, scratch / "stock", scratch / "b", force=True),
    }
    for label, job in jobs.items():
        runs = [seconds(job) for _ in range(3)]
        print(f"{label:20} first {runs[0]:.2f} s, median {statistics.median(runs):.2f} s")


def open_session(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(file, options)


def step(session: onnxruntime.InferenceSession, ids: np.ndarray, cache: Cache | None = None) -> tuple[Any, Cache]:
    """The logits of one row's new tokens, and the longer cache."""
    if cache is None:
        cache = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]}
    past = next(iter(cache.values())).shape[2]
    positions = np.arange(past, past + len(ids))[None]
    mask = np.ones((1, past + len(ids)), np.int64)
    logits, *present = session.run(
        None, {"input_ids": ids[None], "attention_mask": mask, "position_ids": positions} | cache
    )
    return logits[0], dict(zip(cache, present, strict=True))


@torch.no_grad()
def quality(source: str, data: str, documents: int, scratch: Path) -> None:
    """Perplexity and top-1 agreement with PyTorch, on the first context's worth of each document."""
    model, tokenizer = load_model(source), load_tokenizer(source)
    export_model(source, "onnx", scratch, int8=True)
    context = min(model.config.max_position_embeddings, 512)
    rows = [np.array(tokenizer.encode(text)[:context]) for text in islice(read_documents(data), documents)]
    sessions = {
        name: open_session(scratch / f"onnx/{name}.onnx") for name in ("model", "model_quantized", "model_int8")
    }
    totals = {name: torch.zeros(3, dtype=torch.float64) for name in ("pytorch", *sessions)}
    worst = dict.fromkeys(totals, 0.0)
    for row in rows:
        ids = torch.from_numpy(row)
        exact = model(ids[None]).logits[0, :-1]
        for name in totals:
            logits = torch.from_numpy(step(sessions[name], row)[0][:-1]) if name in sessions else exact
            loss = F.cross_entropy(logits, ids[1:], reduction="sum")
            totals[name] += torch.tensor([loss, (logits.argmax(-1) == exact.argmax(-1)).sum(), len(exact)])
            worst[name] = max(worst[name], (logits - exact).abs().max().item())
    for name, (loss, agreed, count) in totals.items():
        print(
            f"{name:16} {count:,.0f} tokens, perplexity {(loss / count).exp():.3f}, "
            f"top-1 agreement {agreed / count:.2%}, largest logit difference {worst[name]:.1e}"
        )


class TracedLlama(torch.nn.Module):
    """Stock Llama behind the inputs and outputs of our graph."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.llama = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = DynamicCache()
        for index, layer in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*layer, index)
        total = torch.arange(mask.shape[1])
        seen = (total <= total[past[0].shape[2] :, None]) & mask[:, None, None].bool()
        logits = self.llama(ids, torch.where(seen, 0.0, -1e30), positions, cache=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def trace(stock: Path, like: onnxruntime.InferenceSession, file: Path) -> None:
    """The usual way to ONNX: `torch.onnx.export`. Its TorchScript exporter is the quicker of its two."""
    inputs, outputs = like.get_inputs(), like.get_outputs()
    past = [torch.zeros(1, x.shape[1], 3, x.shape[3]) for x in inputs[3:]]
    example = (torch.ones(1, 2).long(), torch.ones(1, 5).long(), torch.tensor([[3, 4]]), *past)
    axes = {x.name: {i: size for i, size in enumerate(x.shape) if isinstance(size, str)} for x in inputs + outputs}
    names = {"input_names": [x.name for x in inputs], "output_names": [x.name for x in outputs]}
    buffer: Any = io.BytesIO()
    torch.onnx.export(TracedLlama(stock).eval(), example, buffer, dynamic_axes=axes, dynamo=False, **names)  # type: ignore[arg-type]
    file.write_bytes(buffer.getvalue())


def onnx_speed(name: str, scratch: Path, tokens: int = 200) -> None:
    """Greedy decoding in onnxruntime: our graphs beside a traced stock Llama, plain and with `quantize_dynamic`."""
    model = save_fresh_model(name, scratch / "model")
    elapsed = seconds(partial(export_model, model, "onnx", scratch / "ours", int8=True))
    print(f"export onnx --int8 {elapsed:.1f} s")
    ours = scratch / "ours/onnx"
    files = {"ours fp32": ours / "model.onnx", "peer fp32": scratch / "peer.onnx"}
    files |= {"ours int8": ours / "model_int8.onnx", "peer int8": scratch / "peer8.onnx"}
    trace(export_model(model, "stock", scratch / "stock"), open_session(files["ours fp32"]), files["peer fp32"])
    quantize_dynamic(files["peer fp32"], files["peer int8"], per_channel=True)
    sessions, prompt = {label: open_session(file) for label, file in files.items()}, np.arange(10, 26)
    first, second = (step(sessions[label], prompt)[0] for label in ("ours fp32", "peer fp32"))
    np.testing.assert_allclose(first, second, atol=1e-4)

    def decode(session: onnxruntime.InferenceSession) -> None:
        logits, cache = step(session, prompt)
        for _ in range(tokens - 1):
            logits, cache = step(session, logits[-1:].argmax(-1), cache)

    rounds = [{label: seconds(partial(decode, session)) for label, session in sessions.items()} for _ in range(5)]
    for label, file in files.items():
        speed = tokens / statistics.median(timings[label] for timings in rounds)
        print(f"{label:12} {speed:7,.0f} tokens/s, {file.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["times", "quality", "onnx-speed"])
    parser.add_argument("paths", nargs="*", help="for quality: a model and a data file")
    parser.add_argument("--preset", default="ruq-30m")
    parser.add_argument("--documents", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "quality":
            source, data = options.paths
            quality(source, data, options.documents, Path(scratch))
        else:
            (times if options.what == "times" else onnx_speed)(options.preset, Path(scratch))


if __name__ == "__main__":
    main()
