"""The scaling study: several presets on one tokenizer, split and token budget, and their table and plot."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import check_folder, contents, locked, record, remove, replacing, staged_file, staged_folder
from ruqlm_base.presets import PRESETS, check_presets
from ruqlm_base.sources import Source

from ..data.corpus import Corpus
from ..data.reader import Sources
from ..data.tokenizer import load_tokenizer, save_tokenizer
from ..decoding.text import generate_text
from ..loading import load_model
from ..presets import count_parameters
from .diversity import repeated_rate, type_token_ratio
from .plots import plot_sweep
from .preparation import check_tools, fit_tokenizer, read_corpus
from .processes import process_count
from .progress import write_curve
from .run import TrainResult, train_model
from .run_folder import METRICS, check_unchanged, read_run, write_json
from .settings import Settings, affordable_tokens, new_config

logger = logging.getLogger(__name__)

_STATE, _TOKENIZER, _TABLE, _RESULTS, _PLOT = "sweep.json", "tokenizer", "results.md", "results.json", "scaling.png"
_REPLACEMENT = "replacement"
_SAMPLES, _SAMPLE_TOKENS = 32, 200
_COLUMNS = {
    "preset": ("Model", "s"),
    "parameters": ("Parameters", ","),
    "non_embedding_parameters": ("Without embeddings", ","),
    "loss": ("Loss", ".3f"),
    "bits_per_byte": ("Bits per byte", ".3f"),
    "seconds": ("Seconds", ",.0f"),
    "type_token_ratio": ("Type-token ratio", ".3f"),
    "repeated_5gram_rate": ("Repeated 5-grams", ".1%"),
}


def run_sweep(
    data: Sources | None = None,
    out: Source = "runs/sweep",
    *,
    presets: Sequence[str] | None = None,
    validation: Sources | None = None,
    text_field: str | None = None,
    device: str | None = None,
    force: bool = False,
    report_to: str | Sequence[str] = "none",
    progress: bool = True,
    **choices: Any,
) -> dict[str, Any]:
    """Train each preset into `out/PRESET`, and return what `results.json` holds. Called again, it goes on.

    `choices` are those of `train_model`. By default a GPU trains the five RuqLM sizes, and a CPU the three smallest.
    """
    settings = Settings(**choices)
    settings.check(fine_tuning=False, has_tokenizer=False)
    target, reporters = check_tools(settings, device, report_to)
    if process_count() > 1:
        raise RuqLMError("a sweep runs in one process; start it without torchrun")
    names = list(dict.fromkeys(presets or list(PRESETS)[: 3 if target.type == "cpu" else 5]))
    check_presets(*names)

    with locked(out) as folder:
        replacement, began = folder / _REPLACEMENT, (folder / _STATE).exists()
        if force or not began:
            check_folder(folder, force or contents(folder) <= {_TOKENIZER})
        corpus = read_corpus(data, text_field, validation)
        if force and contents(folder):  # what is there stays whole until the new sweep is
            remove(replacement)
            record(folder, _REPLACEMENT)
            replacement.mkdir()
        work = replacement if replacement.exists() else folder
        state = read_run(work / _STATE) if (work / _STATE).exists() else _begin(work, corpus, settings, names, target)
        check_unchanged(state, settings, {"data": corpus.digest}, folder)
        record(work, *names)
        shared = state["settings"] | state["plan"] | {"vocab_size": None, "strip_diacritics": None}
        shared |= {"tokenizer": work / _TOKENIZER, "device": device, "report_to": reporters, "progress": progress}
        for name in names:
            if name not in state["rows"]:
                logger.info(f"\n{name}: {names.index(name) + 1} of {len(names)}")
                state["rows"][name] = _measure(
                    name, train_model(corpus, work / name, preset=name, resume=True, **shared)
                )
                write_json(work / _STATE, state)
        results = _report(work, corpus, [state["rows"][name] for name in names], state["plan"]["tokens"])
        if work is replacement:
            with replacing(folder) as staging:
                shutil.copytree(work, staging, dirs_exist_ok=True)
        return results


def markdown_table(results: dict[str, Any]) -> str:
    rows = [*results["models"], {"preset": "held-out text", **results["held_out"]}]
    lines = [[title for title, _ in _COLUMNS.values()], ["---", *["---:"] * (len(_COLUMNS) - 1)]]
    lines += [[format(row[key], form) if key in row else "" for key, (_, form) in _COLUMNS.items()] for row in rows]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    text += f"\n\nEach model had a budget of {results['tokens']:,} tokens."
    if fit := results["power_law"]:
        text += f" Loss is about {fit['scale']:.3g} × N^{fit['exponent']:.3f}, for N parameters without embeddings."
    return text


def fit_power_law(sizes: Sequence[int], losses: Sequence[float]) -> dict[str, float] | None:
    """loss = scale * size^exponent, by least squares on the logarithms. Two points would fit anything."""
    if len(set(sizes)) < 3:
        return None
    exponent, log_scale = np.polyfit(np.log(sizes), np.log(losses), 1)
    return {"scale": float(np.exp(log_scale)), "exponent": float(exponent)}


def _begin(folder: Path, corpus: Corpus, settings: Settings, names: list[str], device: Any) -> dict[str, Any]:
    tokenizer = fit_tokenizer(corpus, settings, 8192)
    corpus_tokens = corpus.tokenize(tokenizer, 512)[0].tokens
    configs = [new_config(name, len(tokenizer), settings.context) for name in names]
    tokens = settings.tokens or min(affordable_tokens(config, corpus_tokens, device) for config in configs)
    record(folder, _STATE, _TOKENIZER, _TABLE, _RESULTS, _PLOT, METRICS)
    with staged_folder(folder / _TOKENIZER, force=True) as staging:
        save_tokenizer(tokenizer, staging)
    state = {"format": 1, "settings": settings.given(), "inputs": {"data": corpus.digest}, "plan": {"tokens": tokens}}
    write_json(folder / _STATE, state := state | {"rows": {}})
    return state


def _measure(name: str, result: TrainResult) -> dict[str, Any]:
    model, tokenizer = load_model(result.folder), load_tokenizer(result.folder)
    plain: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "max_new_tokens": _SAMPLE_TOKENS}
    samples = [generate_text(model, tokenizer, seed=seed, **plain) for seed in range(_SAMPLES)]
    return {
        "preset": name,
        "parameters": count_parameters(model.config),
        "non_embedding_parameters": count_parameters(model.config, embeddings=False),
        **{key: getattr(result, key) for key in ("loss", "bits_per_byte", "seconds", "overfitted")},
        **_variety(samples),
    }


def _variety(texts: list[str]) -> dict[str, float]:
    return {"type_token_ratio": type_token_ratio(texts), "repeated_5gram_rate": repeated_rate(texts)}


def _held_out_texts(folder: Path, corpus: Corpus) -> list[str]:
    """As many stretches as there are samples, as long as those, and likewise ending where their document does."""
    tokenizer = load_tokenizer(folder / _TOKENIZER)
    rows = corpus.tokenize(tokenizer, _SAMPLE_TOKENS)[1]
    chosen = [rows[int(index)] for index in np.unique(np.linspace(0, len(rows) - 1, _SAMPLES).astype(int))]
    documents = (row["input_ids"].tensor_split((row["position_ids"] == 0).nonzero().flatten()) for row in chosen)
    return [max((tokenizer.decode(ids, skip_special_tokens=True) for ids in parts), key=len) for parts in documents]


def _report(folder: Path, corpus: Corpus, rows: list[dict[str, Any]], tokens: int) -> dict[str, Any]:
    sizes, losses = [row["non_embedding_parameters"] for row in rows], [row["loss"] for row in rows]
    family = [index for index, row in enumerate(rows) if row["preset"].startswith("ruq")]  # one law, one architecture
    fit = fit_power_law([sizes[index] for index in family], [losses[index] for index in family])
    results = {
        "tokens": tokens,
        "models": rows,
        "held_out": _variety(_held_out_texts(folder, corpus)),
        "power_law": fit,
    }
    curves = {
        row["preset"]: [*map(json.loads, (folder / row["preset"] / METRICS).read_text(encoding="utf-8").splitlines())]
        for row in rows
    }
    write_json(folder / _RESULTS, results)
    with staged_file(folder / METRICS, force=True) as file:
        write_curve(file, [{"preset": name, **point} for name, curve in curves.items() for point in curve])
    with staged_file(folder / _PLOT, force=True) as file:
        plot_sweep(curves, sizes, losses, fit, file)
    with staged_file(folder / _TABLE, force=True) as file:
        file.write_text(f"{markdown_table(results)}\n\n![Loss curves, and loss against size]({_PLOT})\n", "utf-8")
    return results
