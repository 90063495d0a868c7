"""Draw a run's losses, and a sweep's curves and scaling."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .progress import Curve, short_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_run(curve: Curve, best_tokens: int, file: Path) -> None:
    figure = _figure(6.4)
    axes = figure.subplots()
    axes.plot(*_series(curve, "loss"), color="C0", alpha=0.6, linewidth=1, label="training")
    tokens, losses = _series(curve, "eval_loss")
    axes.plot(tokens, losses, "o-", color="C1", markersize=4, label="held-out")
    axes.plot(best_tokens, losses[tokens.index(best_tokens)], "*", color="C3", markersize=13, label="saved model")
    _label_curves(axes, max(losses) + (max(losses) - min(losses)) / 2 + 0.3)
    figure.savefig(file, format="png", dpi=120)


def plot_sweep(
    curves: Mapping[str, Curve],
    sizes: Sequence[int],
    losses: Sequence[float],
    fit: Mapping[str, float] | None,
    file: Path,
) -> None:
    figure = _figure(11)
    left, right = figure.subplots(1, 2)
    for index, (name, curve) in enumerate(curves.items()):
        left.plot(*_series(curve, "loss"), color=f"C{index}", alpha=0.2, linewidth=1)
        left.plot(*_series(curve, "eval_loss"), "o-", color=f"C{index}", markersize=3, label=name)
        right.plot(sizes[index], losses[index], "o", color=f"C{index}", zorder=3)
        right.annotate(name, (sizes[index], losses[index]), xytext=(6, 6), textcoords="offset points")
    _label_curves(left, max(max(_series(curve, "eval_loss")[1]) for curve in curves.values()) + 0.3)
    left.set_title("Held-out loss, with training loss faint")
    if fit:
        line = np.geomspace(min(sizes), max(sizes))
        label = f"{fit['scale']:.3g} × N^{fit['exponent']:.3f}"
        right.plot(line, fit["scale"] * line ** fit["exponent"], "--", color="grey", label=label)
        right.legend()
    right.set(xscale="log", xlabel="N, parameters without embeddings", ylabel="final held-out loss")
    right.set_title("Loss against size")
    right.xaxis.set_major_formatter(lambda value, _: short_count(value))
    right.xaxis.set_minor_formatter(lambda value, _: short_count(value) * (f"{value:e}"[0] in "25"))
    right.margins(0.25, 0.15)
    right.grid(alpha=0.3)
    figure.savefig(file, format="png", dpi=120)


def _figure(width: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and needs no window, unlike pyplot

    return Figure(figsize=(width, 4), layout="constrained")


def _series(curve: Curve, key: str) -> tuple[list[float], list[float]]:
    points = [point for point in curve if key in point]
    return [point["tokens"] for point in points], [point[key] for point in points]


def _label_curves(axes: Any, top: float) -> None:
    """The first steps' losses are far above the rest, and would flatten the picture."""
    lowest, highest = axes.dataLim.intervaly
    top = min(top, highest + 0.05)
    axes.set(xlabel="training tokens", ylabel="loss (nats a token)", ylim=(lowest - 0.05 * (top - lowest), top))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(lambda value, _: short_count(value))
    axes.grid(alpha=0.3)
    axes.legend()
