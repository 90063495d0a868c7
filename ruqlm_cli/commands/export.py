"""`ruqlm export`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from ruqlm_base.outputs import check_file, check_folder

from ..console import note, show
from ..options import Force, Model
from .convert import DType, Tokenizer


def command(
    model: Model,
    format: Annotated[
        Literal["native", "stock", "gguf", "onnx"],
        typer.Option(help="For the native code, plain transformers, llama.cpp, or a browser.", case_sensitive=False),
    ],
    out: Annotated[Path, typer.Option(help="A file for native and gguf; a folder for stock and onnx.")],
    int8: Annotated[bool, typer.Option("--int8", help="Quantise: Q8_0 in gguf, 8-bit graphs as well in onnx.")] = False,
    dtype: DType = "float32",
    tokenizer: Tokenizer = None,
    with_runtime: Annotated[
        bool, typer.Option("--with-runtime", help="Add transformers.js, from npm, so that onnx's page runs.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a model for the native code, stock transformers, llama.cpp or ONNX."""
    (check_file if format in ("native", "gguf") else check_folder)(out, force)
    from ruqlm_hf.convert import export_model

    export_model(
        model, format, out, tokenizer=tokenizer, dtype=dtype, int8=int8, with_runtime=with_runtime, force=force
    )
    size = sum(file.stat().st_size for file in [out, *out.rglob("*")] if file.is_file())
    show(f"{out}: {format}, {size / 1e6:,.1f} MB")
    if with_runtime:
        note(f"to try it: python -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(out))}")
    elif format == "onnx":
        note("its page, index.html, also needs transformers.js: export with --with-runtime to get that from npm")
