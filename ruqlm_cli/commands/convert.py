"""`ruqlm convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import check_folder

from ..console import show
from ..options import Force, existing

DType = Annotated[
    Literal["float32", "float16", "bfloat16", "fp32", "fp16", "bf16", "f32", "f16"],
    typer.Option(help="float32, float16 or bfloat16.", metavar="TYPE", case_sensitive=False),
]
Tokenizer = Annotated[
    str | None,
    typer.Option(
        help="A tokenizer.json, a vocab.json beside its merges.txt, or a folder. [default: the one with the weights]",
        metavar="PATH",
        callback=existing,
    ),
]


def command(
    source: Annotated[
        str, typer.Argument(help="A native checkpoint, or a Llama-layout folder or Hub id.", callback=existing)
    ],
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    tokenizer: Tokenizer = None,
    no_tokenizer: Annotated[bool, typer.Option("--no-tokenizer", help="Convert the weights alone.")] = False,
    args: Annotated[
        Path | None,
        typer.Option(
            help="A JSON file of native arguments. [default: one with the weights]", exists=True, dir_okay=False
        ),
    ] = None,
    n_heads: Annotated[int | None, typer.Option(min=1, help="The head count, which weights don't tell.")] = None,
    n_kv_heads: Annotated[
        int | None, typer.Option(min=1, help="RuqLM's key heads, checked against the weights.")
    ] = None,
    max_seq_len: Annotated[int | None, typer.Option(min=1, help="RuqLM's context. [default: stored, or 512]")] = None,
    rope_theta: Annotated[float | None, typer.Option(help="RuqLM's RoPE base. [default: stored, or 10000]")] = None,
    norm_eps: Annotated[float | None, typer.Option(help="RuqLM's RMSNorm epsilon. [default: stored, or 1e-5]")] = None,
    dropout: Annotated[float | None, typer.Option(help="Dropout for further training. [default: as native]")] = None,
    dtype: DType = "float32",
    force: Force = False,
) -> None:
    """Make a model folder from a native checkpoint or a Llama model."""
    if tokenizer and no_tokenizer:
        raise RuqLMError("pass --tokenizer or --no-tokenizer, not both")
    check_folder(out, force)
    from ruqlm_hf.convert import convert_checkpoint

    model = convert_checkpoint(
        source,
        out,
        tokenizer=False if no_tokenizer else tokenizer,
        args_file=args,
        dtype=dtype,
        force=force,
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        max_seq_len=max_seq_len,
        rope_theta=rope_theta,
        norm_eps=norm_eps,
        dropout=dropout,
    )
    show(f"{out}: {type(model).__name__}, {model.num_parameters():,} parameters")
