"""`ruqlm tokenizer`."""

from pathlib import Path
from typing import Annotated

import typer

from ruqlm_base.outputs import check_folder

from ..console import note, show
from ..options import Data, Force, TextField, count


def command(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder to write the tokenizer to.")],
    vocab_size: Annotated[int, typer.Option(parser=count, metavar="N", help="The most entries it may have.")] = 8192,
    strip_diacritics: Annotated[
        bool, typer.Option("--strip-diacritics", help="Drop Arabic vowel marks from all text that it encodes.")
    ] = False,
    text_field: TextField = None,
    force: Force = False,
) -> None:
    """Train a byte-level BPE tokenizer on your text."""
    check_folder(out, force)
    from ruqlm_hf.data.build import build_tokenizer

    report = build_tokenizer(data, out, vocab_size, strip_diacritics, text_field, force)
    size = len(report.tokenizer)
    if size < vocab_size:
        note(f"The corpus is too small to fill a vocabulary of {vocab_size:,}")
    show(f"Vocabulary: {size:,} entries")
    show(f"Held-out text: {report.tokens_per_word:.2f} tokens a word, over {report.words:,} words")
    show(f"Saved to {out}")
