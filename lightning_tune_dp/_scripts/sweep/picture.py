"""The score against each searched value. This imports matplotlib, which is an extra."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure
from optuna.trial import FrozenTrial

from lightning_tune_dp._scripts.sweep.command import Command

_COLUMNS = 4
_LARGEST = 1e300
"""matplotlib's margins overflow beyond this."""


def save(ranking: Sequence[FrozenTrial], command: Command, metric: str, file: Path) -> None:
    """`ranking` starts with the best trial."""
    shown = [each for each in ranking if abs(each.values[0]) < _LARGEST]
    scores = [each.values[0] for each in shown]
    columns, rows = min(len(command.space), _COLUMNS), math.ceil(len(command.space) / _COLUMNS)
    with style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        figure = Figure(figsize=(1 + 3.2 * columns, 3.2 * rows), layout="constrained")
        for number, (name, searched) in enumerate(command.space.items(), 1):
            axes = figure.add_subplot(rows, columns, number, xlabel=name, ylabel=metric)
            places = [searched.distribution.to_internal_repr(each.params[name]) for each in shown]
            axes.scatter(places, scores, alpha=0.7)
            axes.scatter(places[:1], scores[:1], marker="*", s=180, color="crimson", label="best")
            if searched.texts:
                axes.set_xticks(range(len(searched.texts)), searched.texts)
                axes.set_xlim(-0.5, len(searched.texts) - 0.5)
            elif places and getattr(searched.distribution, "log", False):
                axes.set_xscale("log")
            if scores and 0 < 100 * min(scores) < max(scores):
                axes.set_yscale("log")
            for axis in (each for each in (axes.xaxis, axes.yaxis) if each.get_scale() == "log"):
                axis.set_major_formatter("{x:g}")  # the usual labels are formulas
                axis.set_minor_formatter("")
        figure.axes[0].legend()
        figure.savefig(file, dpi=120)
