"""`ruqlm generate`."""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import typer

from ..console import show
from ..options import Device, Model, count


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or a chat's first message.")] = "",
    max_new_tokens: Annotated[int, typer.Option(parser=count, metavar="N", help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. [default: the model's]")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Draw from the K likeliest tokens; 0 is all.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Draw from this much probability.")] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help="Skip tokens under this share of the best.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(min=0, help="Above 1 discourages repeats.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed writes the same text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer each line of standard input, until it ends.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Use 8-bit weights: faster, on a CPU only.")] = False,
    window_stride: Annotated[
        int | None, typer.Option(min=1, help="Past the context, drop this many tokens at a time: faster, not exact.")
    ] = None,
    device: Device = None,
) -> None:
    """Continue a text, or hold a conversation."""
    from ruqlm_hf.data.tokenizer import load_tokenizer
    from ruqlm_hf.decoding.text import generate_text
    from ruqlm_hf.loading import load_model

    write = partial(
        generate_text,
        load_model(model, device or ("cpu" if int8 else None)),
        load_tokenizer(model),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        int8=int8,
        window_stride=window_stride,
    )
    if not chat:
        _stream(partial(write, prompt), opening=prompt)
        return
    messages = []
    for message in _user_turns(prompt):
        messages.append({"role": "user", "content": message})
        messages.append({"role": "assistant", "content": _stream(partial(write, messages))})


def _stream(write: Callable[..., str], opening: str = "") -> str:
    """Print a text as it comes. Its opening waits for the first piece, so that a refusal prints nothing."""

    def print_piece(piece: str) -> None:
        nonlocal opening
        show(opening + piece, end="")
        opening = ""

    text = write(on_text=print_piece)
    show(opening)
    return text


def _user_turns(first: str) -> Iterator[str]:
    if first:
        yield first
    if isinstance(sys.stdin, io.TextIOWrapper):  # bytes that are no text are refused later, with a message
        sys.stdin.reconfigure(encoding=None if sys.stdin.isatty() else "utf-8", errors="surrogateescape")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := line.removeprefix("\ufeff").strip():
            yield message
