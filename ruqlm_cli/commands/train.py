"""`ruqlm train`."""

import shlex
import signal
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ruqlm_base.outputs import check_folder
from ruqlm_base.presets import PRESETS, check_presets

from .. import options
from ..console import note, show
from ..options import count, existing


def command(
    invocation: typer.Context,
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    data: options.Corpus = None,
    preset: Annotated[str | None, typer.Option(help=f"{', '.join(PRESETS)}. [default: to suit]")] = None,
    base: Annotated[
        str | None, typer.Option("--from", help="Fine-tune this model folder or Hub id.", callback=existing)
    ] = None,
    tokens: options.Tokens = None,
    tokenizer: Annotated[str | None, typer.Option(help="Use this tokenizer, not a new one.", callback=existing)] = None,
    vocab_size: options.VocabSize = None,
    strip_diacritics: options.StripDiacritics = False,
    validation: options.Validation = None,
    text_field: options.TextField = None,
    lora: Annotated[bool, typer.Option("--lora", help="With --from: train an adapter, and merge it.")] = False,
    lora_rank: Annotated[int | None, typer.Option(min=1, help="[default: 16]")] = None,
    context: Annotated[int | None, typer.Option(parser=count, metavar="N", help="Tokens in a row.")] = None,
    batch_size: options.BatchSize = None,
    learning_rate: Annotated[float | None, typer.Option("--learning-rate", "--lr", help="The peak rate.")] = None,
    weight_decay: Annotated[float | None, typer.Option(min=0)] = None,
    dropout: Annotated[float | None, typer.Option(min=0, max=0.99)] = None,
    optimizer: Annotated[Literal["muon", "adamw"] | None, typer.Option(help="[default: muon]")] = None,
    precision: Annotated[Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="[default: the fastest]")] = None,
    compile: Annotated[bool | None, typer.Option(help="Compile the blocks. [default: for long CPU runs]")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    save_every: Annotated[float, typer.Option(min=0, help="Seconds between checkpoints.")] = 60,
    report_to: options.ReportTo = "none",
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the latest checkpoint in --out.")] = False,
    force: options.Force = False,
) -> None:
    """Turn your text into a tokenizer and a model, or fine-tune a model on it."""
    check_presets(preset)
    if not (out / "checkpoints").is_dir():
        check_folder(out, force or resume)
    from ruqlm_hf.training.processes import is_first_process, process_count
    from ruqlm_hf.training.run import train_model

    absent_is_none = {"data": data or None, "strip_diacritics": strip_diacritics or None, "lora": lora or None}
    given: dict[str, Any] = invocation.params | absent_is_none
    try:
        result = train_model(**given)
    except KeyboardInterrupt as stop:
        if is_first_process() and (out / "checkpoints").is_dir():
            words = [word for word in invocation.obj if word not in ("--force", "--resume")]
            launch = "" if process_count() == 1 else ", give the same launcher -m ruqlm_cli with"
            again = shlex.join([*["ruqlm"] * (not launch), *words, "--resume"])
            note(f"{str(stop) or 'Stopped.'} To go on{launch}:\n  {again}")
        raise typer.Exit(128 + getattr(stop, "signal", signal.SIGINT)) from None
    if is_first_process():
        if result.sample is not None:
            show(f"Sample:\n{result.sample}\n")
        scores = f"perplexity {result.perplexity:,.1f}, {result.bits_per_byte:.3f} bits per byte"
        show(f"Held-out loss: {result.loss:.3f} ({scores})")
        show(f"Saved to {out}, with the loss plot in {out / 'loss.png'}")
