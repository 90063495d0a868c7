"""`ruqlm sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from ruqlm_base.outputs import check_folder
from ruqlm_base.presets import check_presets

from .. import options
from ..console import note, show


def command(
    out: Annotated[Path, typer.Option(help="The folder for the models, the table and the plot.")],
    data: options.Corpus = None,
    presets: Annotated[
        str | None, typer.Option(help="Names, between commas. [default: three RuqLM sizes on a CPU, five on a GPU]")
    ] = None,
    tokens: options.Tokens = None,
    vocab_size: options.VocabSize = None,
    strip_diacritics: options.StripDiacritics = False,
    validation: options.Validation = None,
    text_field: options.TextField = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    device: options.Device = None,
    report_to: options.ReportTo = "none",
    resume: Annotated[bool, typer.Option("--resume", help="Optional: the same command always goes on.")] = False,
    force: options.Force = False,
) -> None:
    """Train several sizes on one tokenizer, split and budget, and compare them."""
    names = [name.strip() for name in presets.split(",")] if presets else []
    check_presets(*names)
    if not (out / "sweep.json").exists():
        check_folder(out, force=True)
    from ruqlm_hf.training.loop import Interrupted
    from ruqlm_hf.training.sweep import markdown_table, run_sweep

    try:
        results = run_sweep(
            data or None,
            out,
            presets=names,
            tokens=tokens,
            vocab_size=vocab_size,
            strip_diacritics=strip_diacritics or None,
            validation=validation,
            text_field=text_field,
            batch_size=batch_size,
            seed=seed,
            device=device,
            report_to=report_to,
            force=force and not resume,
        )
    except Interrupted as stop:
        note(f"{stop} To go on, run the same command{' without --force' * force}.")
        raise typer.Exit(128 + stop.signal) from None
    show(markdown_table(results))
    note(f"Saved to {out}: results.md, results.json and scaling.png")
