"""Draw a RoPE lesson: how the query's pairs turn, and the score against distance."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import staged_file
from ruqlm_base.sources import Source

from . import rope
from .rope import Floats
from .rope_lesson import Lesson

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MOST_PAIRS, _MOST_LABELS = 4, 12
_DISTANCES = np.arange(49)


def save_plot(lesson: Lesson, file: Source, force: bool = False) -> None:
    """Write the picture, in the format that the file's extension names."""
    if (kind := Path(file).suffix[1:].lower()) not in _FORMATS:
        raise RuqLMError(f"{file}: a picture's name must end in .png, .svg, .pdf or .jpg")
    with staged_file(file, force) as partial:
        draw(lesson).savefig(partial, format=kind, dpi=100)


def draw(lesson: Lesson) -> Figure:
    """Above, up to four pairs from the fastest to the slowest. Below, scores from two places in the text."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(f"RoPE with {lesson.setting}", fontweight="bold")
    above, below = figure.subfigures(2, 1, squeeze=False)[:, 0]

    pairs = np.linspace(0, lesson.head_dim // 2 - 1, min(lesson.head_dim // 2, _MOST_PAIRS)).round().astype(int)
    for column, pair in enumerate(pairs, start=1):
        _draw_turns(turns := above.add_subplot(1, len(pairs), column), lesson, pair)
    handles = turns.get_legend_handles_labels()[0]
    above.legend(handles=handles[:: -(-len(handles) // _MOST_LABELS)], title="Position", loc="outside right center")

    left, right = below.subplots(1, 2)
    _draw_scores(left, lesson, lesson.key, "The query against the key")
    _draw_scores(right, lesson, lesson.query, "The query against a key equal to it")
    below.legend(handles=left.get_legend_handles_labels()[0], loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_turns(axes: Axes, lesson: Lesson, pair: int) -> None:
    partner = pair + lesson.head_dim // 2
    points = rope.rotate(lesson.query, lesson.positions, lesson.theta)[:, [pair, partner]]
    radius = float(np.hypot(*points[0]))
    axes.add_patch(Circle((0, 0), radius, fill=False, color="0.8"))
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(points)))
    for position, (x, y), colour in zip(lesson.positions, points, colours, strict=True):
        axes.plot([0, x], [0, y], "-o", markevery=[1], color=colour, label=str(position))
    speed, reach = rope.frequencies(lesson.head_dim, lesson.theta)[pair], (-1.15 * radius, 1.15 * radius)
    axes.set_title(f"Pair {pair} turns {speed:.2g} rad\na position", fontsize="medium")
    axes.set(xlabel=f"query[{pair}]", ylabel=f"query[{partner}]", xlim=reach, ylim=reach, aspect="equal")


def _draw_scores(axes: Axes, lesson: Lesson, key: Floats, title: str) -> None:
    for start, style in ((0, ".-"), (100, "o")):
        scores = rope.score(lesson.query, key, start + _DISTANCES, start, lesson.theta, lesson.key_theta)
        axes.plot(_DISTANCES, scores, style, fillstyle="none" if start else "full", label=f"key at position {start}")
    axes.set_title(title, fontsize="medium")
    axes.set(xlabel="Distance from the key to the query", ylabel="Score")
    axes.grid(color="0.92")
