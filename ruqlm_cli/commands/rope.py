"""`ruqlm rope`."""

from pathlib import Path
from typing import Annotated

import typer

from ruqlm_base.outputs import check_file

from ..console import note, show
from ..options import Force


def command(
    head_dim: Annotated[int, typer.Option(metavar="D", help="How many numbers a query or a key has.")] = 4,
    theta: Annotated[float, typer.Option(metavar="T", help="The larger, the slower the later pairs turn.")] = 10000,
    key_theta: Annotated[float | None, typer.Option(metavar="T", help="Another theta for the key alone.")] = None,
    positions: Annotated[str, typer.Option(metavar="M,...", help="Where to show the table and the query.")] = "0,1,2",
    pairs: Annotated[
        str, typer.Option(metavar="M:N,...", help="The positions of a query and a key to score.")
    ] = "5:3,100:98,1:0",
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")] = None,
    force: Force = False,
) -> None:
    """Show how rotary position embedding works, on small vectors."""
    try:
        places = [int(place) for place in positions.split(",")]
    except ValueError:
        raise typer.BadParameter("give whole numbers, such as 0,10,20", param_hint="--positions") from None
    try:
        scored = [(int(m), int(n)) for m, n in (pair.split(":") for pair in pairs.split(","))]
    except ValueError:
        raise typer.BadParameter("give pairs of whole numbers, such as 5:3,100:98", param_hint="--pairs") from None
    if plot:
        check_file(plot, force)
    from ruqlm_hf.rope_lesson import Lesson, demonstrate

    lesson = Lesson(head_dim, theta, key_theta, places, scored)
    if plot:
        from ruqlm_hf.rope_plot import save_plot

        save_plot(lesson, plot, force)
    show(demonstrate(lesson))
    if plot:
        note(f"Saved the picture to {plot}")
