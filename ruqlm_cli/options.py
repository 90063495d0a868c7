"""The arguments that several commands share, checked before the library is loaded."""

import re
from typing import Annotated

import typer

from ruqlm_base.sources import check_source


def count(text: str | int) -> int:
    """Read a positive count such as 500, 64k, 2.5M or 1B."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmb]?)", str(text).strip().lower().replace("_", ""))
    value = round(float(match[1]) * 1000 ** " kmb".index(match[2] or " ")) if match else 0
    if value < 1:
        raise typer.BadParameter(f"{text!r} is no positive count, such as 500, 64k or 2M")
    return value


def existing(value: str | list[str] | None) -> str | list[str] | None:
    """A callback that refuses paths which are neither on disk nor Hub ids."""
    for source in [value] if isinstance(value, str) else value or []:
        check_source(source)
    return value


Model = Annotated[str, typer.Argument(help="A model folder or a Hub id.", callback=existing)]
Data = Annotated[list[str], typer.Argument(help="Files, folders or Hub datasets.", callback=existing)]
TextField = Annotated[str | None, typer.Option(help="The field or column that holds the text.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier result, once the new one is whole.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... [default: a CUDA GPU if there is one]")]
Corpus = Annotated[
    list[str] | None,
    typer.Argument(help="Files, folders or Hub datasets. [default: the built-in sample stories]", callback=existing),
]
Validation = Annotated[
    list[str] | None, typer.Option(help="Held-out text of your own. [default: a part of the data]", callback=existing)
]
Tokens = Annotated[
    int | None, typer.Option(parser=count, metavar="N", help="How many tokens to train on, such as 20M.")
]
VocabSize = Annotated[int | None, typer.Option(parser=count, metavar="N", help="The tokenizer's most entries.")]
StripDiacritics = Annotated[
    bool, typer.Option("--strip-diacritics", help="Have the tokenizer drop Arabic vowel marks.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows a step, over all processes.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Seeds the weights and the order of rows. [default: 0]")]
ReportTo = Annotated[str, typer.Option(help="Trainer's integrations to log to, such as tensorboard or wandb.")]
