"""Draw a search's timeline. This is the only module that imports matplotlib, an extra, so import it on use."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lightning_tune_dp._cli.lanes import Bar, Row, busy_share, lay_out, time_range, without_pauses
from lightning_tune_dp._cli.search_log import Search, Trial, TrialStatus

# The user's matplotlibrc may turn TeX on, and by default "$" starts a formula: both would choke on trial names.
_STYLE: list[Any] = ["default", {"text.parse_math": False, "font.size": 9}]
_NO_SCORE = to_rgba("0.8")
_RESTARTED = "retried or resumed later"
_BEST = "best"
_MARKERS = {
    TrialStatus.STOPPED.value: ("o", "white"),
    TrialStatus.FAILED.value: ("X", "red"),
    TrialStatus.UNFINISHED.value: (">", "orange"),
    _RESTARTED: ("d", "0.6"),
    _BEST: ("*", "gold"),
}
_LARGEST_SCORE = 1e300
"""Where the colour scale ends at the latest. matplotlib multiplies its range, which must not overflow."""
_ROW_FILL = 0.86
_NAME_FONT = "DejaVu Sans Mono"
_NAME_POINTS = 7
_LETTER_POINTS = 0.61 * _NAME_POINTS

_Box = tuple[float, float, float, float]  # left, right, top and bottom, on the axes' scales


def draw(search: Search, metric: str | None, mode: str) -> Figure:
    """Draw a search in which at least one trial held a card. `mode` says which end of `metric` is good."""
    trials, pauses = without_pauses(search.trials)
    search, rows = replace(search, trials=tuple(trials)), lay_out(trials)
    start, end = time_range(rows)
    seconds = end - start
    unit, unit_name = (3600, "hours") if seconds > 3 * 3600 else (60, "minutes") if seconds > 180 else (1, "seconds")
    boxes = [(bar, _box(bar, index, start, unit)) for index, row in enumerate(rows) for bar in row.bars]

    with style.context(_STYLE):
        figure = Figure(figsize=_size(rows), dpi=130, layout="constrained")
        axes = figure.add_subplot()
        axes.set_title(_title(search, rows, seconds), fontsize=12)
        axes.set_xlabel(f"{unit_name} since the first trial started")
        axes.set_xlim(0, (seconds or 1) / unit * 1.01)
        _draw_rows(axes, rows)
        scale = _draw_colour_bar(figure, axes, search, metric, mode)
        colours = [_colour(scale, _score(bar.trial, metric)) for bar, _ in boxes]
        corners = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for _, (x0, x1, y0, y1) in boxes]
        axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="0.15", linewidths=0.3))

        best = _best(search, metric, mode)
        legend: list[Any] = [*_draw_start_ups(axes, boxes, unit), *_draw_marks(axes, boxes, best)]
        if pauses:
            label = (
                f"{_count(len(pauses), 'pause')}, left out ({timedelta(seconds=round(sum(gap for _, gap in pauses)))})"
            )
            lines = [axes.axvline((time - start) / unit, color="red", ls="--", label=label) for time, _ in pauses]
            legend.append(lines[0])
        if scale and _NO_SCORE in colours:
            legend.append(Patch(facecolor=_NO_SCORE, edgecolor="0.15", label="no finite score"))
        caption = _caption(search) + (f"\n{_describe(best, metric)}" if best and metric else "")
        figure.legend(handles=legend, loc="outside lower center", ncols=8, frameon=False, title=caption)

        # Which names fit is known only once the axes have their final size.
        figure.draw_without_rendering()
        for (bar, box), colour in zip(boxes, colours, strict=True):
            name = f"+ {bar.trial.name}" if bar.is_borrowed else bar.trial.name
            _draw_name(axes, name, (box[0] + bar.attempt.start_up / unit, *box[1:]), colour)
    return figure


def save(figure: Figure, output: Path) -> None:
    # pgf would hand the trial names to LaTeX.
    formats = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})
    asked = f"Cannot write the picture to {str(output)!r}"
    if output.suffix[1:].lower() not in formats:
        raise ValueError(f"{asked}: its suffix must be one of {', '.join(formats)}. Try: -o timeline.png")
    try:
        with style.context(_STYLE):
            figure.savefig(output, dpi=figure.dpi)
    except OSError as error:
        raise ValueError(f"{asked}: {error.strerror or error}. Give -o a file in a folder you can write to.") from error


def _size(rows: Sequence[Row]) -> tuple[float, float]:
    """Return inches: wider for many short trials, taller for many rows and thin shares."""
    thinnest = min(bar.height for row in rows for bar in row.bars)
    most_in_a_lane = max(sum(bar.height for bar in row.bars) for row in rows)
    row_height = min(max(0.4, 0.18 / thinnest), 1.5)
    return min(max(12, 0.16 * most_in_a_lane), 24), min(max(3.5, 1.6 + row_height * len(rows)), 40)


def _box(bar: Bar, row_index: int, start: float, unit: float) -> _Box:
    top = row_index + (bar.offset - 0.5) * _ROW_FILL
    return (bar.attempt.start - start) / unit, (bar.attempt.end - start) / unit, top, top + bar.height * _ROW_FILL


def _title(search: Search, rows: Sequence[Row], seconds: float) -> str:
    parts = [_count(len(search.trials), "trial")]
    for noun, is_cpu in (("card", False), ("CPU rank", True)):
        if chosen := [row for row in rows if row.card.is_cpu == is_cpu]:
            parts.append(f"{_count(len(chosen), noun)} {busy_share(chosen, seconds):.0%} busy")
    if (most := max(row.most_at_once for row in rows)) > 1:
        parts.append(f"up to {most} trials on a card")
    unfinished = any(trial.status is TrialStatus.UNFINISHED for trial in search.trials)
    return f"{_plain(search.folder.resolve().name, 40)}{' (unfinished)' if unfinished else ''}: {', '.join(parts)}"


def _caption(search: Search) -> str:
    statuses = Counter(trial.status for trial in search.trials)
    caption = ", ".join(f"{statuses[status]} {status.value}" for status in TrialStatus if statuses[status]) + "."
    hidden = [trial for trial in search.trials if not trial.attempts]
    failed = sum(trial.status is TrialStatus.FAILED for trial in hidden)
    reasons = {"failed before the first report": failed, "with no cards reported": len(hidden) - failed}
    if hidden:
        caption += f" Not drawn: {', '.join(f'{count} {reason}' for reason, count in reasons.items() if count)}."
    if any(attempt.loans for trial in search.trials for attempt in trial.attempts):
        caption += " + is a borrowed device."
    return f"{caption} A bar ends at its last report."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _draw_rows(axes: Axes, rows: Sequence[Row]) -> None:
    points = min(9.0, 2300 / len(rows))  # The picture's height has a limit, so very many labels must shrink.
    axes.set_yticks(range(len(rows)), [_plain(row.label, 40) for row in rows], fontsize=points)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    for index, row in enumerate(rows):
        axes.axhspan(index - _ROW_FILL / 2, index + _ROW_FILL / 2, color="0.96", linewidth=0, zorder=0)
        if index and row.card.node != rows[index - 1].card.node:
            axes.axhline(index - 0.5, color="black", linewidth=0.8)


def _score(trial: Trial, metric: str | None) -> float:
    return math.nan if metric is None else trial.metrics.get(metric, math.nan)


def _colour(scale: ScalarMappable | None, score: float) -> tuple[float, ...]:
    if scale is None or not math.isfinite(score):
        return _NO_SCORE
    return tuple(scale.to_rgba(np.clip([score], *scale.get_clim()))[0])


def _draw_colour_bar(
    figure: Figure, axes: Axes, search: Search, metric: str | None, mode: str
) -> ScalarMappable | None:
    """Draw a scale on which bright is good, unless there is no score to show."""
    scores = [score for trial in search.trials if trial.attempts and math.isfinite(score := _score(trial, metric))]
    if metric is None or not scores:
        return None
    shown = np.clip(scores, -_LARGEST_SCORE, _LARGEST_SCORE).tolist()
    low, high = min(shown), max(shown)
    if len(scores) >= 4:
        # One diverged trial would give all the others the same colour, so the bad end stops short of far outliers.
        lower, _, upper = statistics.quantiles(shown, method="inclusive")
        reach = 3 * (upper - lower)
        if mode == "min" and low < upper + reach < high:
            high = upper + reach
        elif mode == "max" and low < lower - reach < high:
            low = lower - reach
    extend = (("neither", "max"), ("min", "both"))[min(scores) < low][max(scores) > high]
    scale = ScalarMappable(Normalize(low, high), "viridis_r" if mode == "min" else "viridis")
    label = f"last {_plain(metric, 30)}\n({'lower' if mode == 'min' else 'higher'} is better)"
    aspect = 5 * figure.get_figheight()  # Keeps the bar's width the same in a tall picture.
    figure.colorbar(scale, ax=axes, label=label, extend=extend, pad=0.01, aspect=aspect)
    return scale


def _best(search: Search, metric: str | None, mode: str) -> Trial | None:
    scored = [
        trial
        for trial in search.trials
        if trial.attempts and trial.status is not TrialStatus.FAILED and math.isfinite(_score(trial, metric))
    ]
    return (min if mode == "min" else max)(scored, key=lambda trial: _score(trial, metric), default=None)


def _describe(best: Trial, metric: str) -> str:
    config = ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in best.config.items()
    )
    return _plain(f"Best: {best.name}, with {metric} {best.metrics[metric]:.4g}. {config}", 150)


def _draw_start_ups(axes: Axes, boxes: Sequence[tuple[Bar, _Box]], unit: float) -> list[Any]:
    """Returns the legend's entries."""
    parts = [(x0, x0 + bar.attempt.start_up / unit, y0, y1) for bar, (x0, _, y0, y1) in boxes if bar.attempt.start_up]
    if not parts:
        return []
    corners = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for x0, x1, y0, y1 in parts]
    axes.add_collection(PolyCollection(corners, facecolors="white", edgecolors="0.6", linewidths=0.3, hatch="////"))
    return [Patch(facecolor="white", edgecolor="0.6", hatch="////", label="starting up")]


def _draw_marks(axes: Axes, boxes: Sequence[tuple[Bar, _Box]], best: Trial | None) -> list[Any]:
    """Mark the end of the best trial, and of every bar that did not simply finish. Returns the legend's entries."""
    ends: dict[str, list[tuple[float, float]]] = {}
    for bar, (_, right, top, bottom) in (each for each in boxes if not each[0].is_borrowed):
        ending = bar.trial.status.value if bar.attempt is bar.trial.attempts[-1] else _RESTARTED
        for kind in (ending, _BEST) if bar.trial is best and ending != _RESTARTED else (ending,):
            ends.setdefault(kind, []).append((right, (top + bottom) / 2))
    entries = []
    for ending, (marker, colour) in _MARKERS.items():
        if ending in ends:
            # Most trials of a large search are stopped: full-size marks would hide their bars.
            size = {_BEST: 13, TrialStatus.FAILED.value: 8}.get(ending, 3.5 if len(boxes) > 200 else 6)
            x, y = zip(*ends[ending], strict=True)
            entries += axes.plot(x, y, marker, ms=size, mfc=colour, mec="black", mew=0.5, label=ending, clip_on=False)
    return entries


def _draw_name(axes: Axes, name: str, box: _Box, colour: tuple[float, ...]) -> None:
    left, right, top, bottom = box
    corners = axes.transData.transform([(left, bottom), (right, top)])
    width, height = (corners[1] - corners[0]) * 72 / axes.figure.dpi
    letters = min(int((width - 8) / _LETTER_POINTS), 60)  # The margin is for the marks at both ends.
    if letters < 4 or height < _NAME_POINTS:
        return
    is_bright = 0.3 * colour[0] + 0.6 * colour[1] + 0.1 * colour[2] > 0.5
    axes.text(
        (left + right) / 2,
        (top + bottom) / 2,
        _plain(name, letters, _NAME_FONT),
        color="black" if is_bright else "white",
        family=_NAME_FONT,
        fontsize=_NAME_POINTS,
        ha="center",
        va="center_baseline",
        in_layout=False,
    )


def _plain(text: str, letters: int, family: str = "DejaVu Sans") -> str:
    """Return one line of at most `letters`, with escapes for control characters and those that the font lacks."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
    text = "".join(
        letter if letter.isprintable() and font.get_char_index(ord(letter)) else ascii(letter)[1:-1] for letter in text
    )
    if len(text) <= letters:
        return text
    # Trials' names tend to differ at the end, so that part is kept first.
    head = max(0, (letters - 10) // 2)
    return f"{text[:head]}…{text[head + 1 - letters :]}"
