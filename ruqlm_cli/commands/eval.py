"""`ruqlm eval`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from ..console import show
from ..options import Data, Device, Model, TextField


def command(
    model: Model,
    data: Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    text_field: TextField = None,
    stride: Annotated[
        int | None, typer.Option(min=1, help="Tokens between a long document's windows. [default: the context]")
    ] = None,
    device: Device = None,
) -> None:
    """Score a model on text. Bits per byte compares across tokenizers."""
    from ruqlm_hf.training.evaluation import evaluate_model

    scores = evaluate_model(model, data, text_field=text_field, stride=stride, device=device)
    if as_json:
        show(json.dumps(asdict(scores)))
        return
    for name, form in zip(asdict(scores), (",", ",", ",", ".4f", ",.2f", ".4f"), strict=True):
        show(f"{name.replace('_', ' '):<14}{getattr(scores, name):>14{form}}")
