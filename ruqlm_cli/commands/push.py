"""`ruqlm push`."""

from typing import Annotated

import typer

from ruqlm_base.sources import check_local

from ..console import show


def command(
    model: Annotated[str, typer.Argument(help="A model folder.")],
    repo: Annotated[str, typer.Argument(help="owner/name, or a name alone for your own account.")],
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or upload into one that is.")
    ] = False,
    message: Annotated[str, typer.Option(help="The commit message.")] = "Upload model",
) -> None:
    """Publish a model on the Hugging Face Hub, in private by default."""
    check_local(model)
    from ruqlm_hf.hub import push_model

    show(push_model(model, repo, public, message=message))
