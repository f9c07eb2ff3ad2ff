"""What differs between two recordings by more than rounding explains, and why."""

import math
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_tune_dp._lightning.comparing.recording import AT_THE_START, LOGGED, LOSS, WEIGHT, Place, Recording

_TIMES_THE_NUDGE = 10
"""A difference counts if it is this much larger than what follows from a change in the weights' last place."""


class Difference(NamedTuple):
    place: Place
    on_one: float | None
    on_several: float | None


def differences(one: Recording, several: Recording, nudged: Recording | None) -> list[Difference]:
    found = []
    for place in one.values | several.values:
        expected, actual = one.values.get(place), several.values.get(place)
        allowed = _allowed(place, one) if expected is not None else 0.0
        if nudged is not None and math.isfinite(moved := _distance(expected, nudged.values.get(place))):
            allowed += _TIMES_THE_NUDGE * moved
        if not _distance(expected, actual) <= allowed:
            found.append(Difference(place, *_furthest(expected, actual)))
    return found


def _allowed(place: Place, one: Recording) -> float:
    """For a weight, mostly a part of the way that it has gone: Adam makes a full step of a gradient near zero."""
    kind, when, name = place
    value = one.values[place]
    if not value.is_floating_point():
        return 0.0
    size = float(value.double().nan_to_num(0, 0, 0).norm())
    rounding = max(one.rounding, torch.finfo(value.dtype).eps)
    if kind != WEIGHT:
        return min(max(200 * rounding, 1e-9), 0.02) * max(size, 0.01)
    way = _distance(value, one.values.get((WEIGHT, AT_THE_START, name), torch.zeros_like(value)))
    of_the_way = min(max(30 * math.sqrt(rounding), 1e-6), 0.3) * way if math.isfinite(way) else 0.0
    return of_the_way + 4 * torch.finfo(value.dtype).eps * size if when != AT_THE_START else 0.0


def _distance(one: torch.Tensor | None, other: torch.Tensor | None) -> float:
    if one is None or other is None or one.shape != other.shape:
        return math.inf
    return float(_gaps(one, other).norm())


def _gaps(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    kind = torch.promote_types(one.dtype, torch.float64)
    gaps = (one.to(kind) - other.to(kind)).abs().nan_to_num(math.inf, math.inf)
    return gaps.masked_fill((one == other) | (one.isnan() & other.isnan()), 0).flatten()


def _furthest(one: torch.Tensor | None, other: torch.Tensor | None) -> tuple[float | None, float | None]:
    index = 0 if one is None or other is None or one.shape != other.shape else int(_gaps(one, other).argmax())
    first, second = (None if each is None else float(each.flatten()[index].real) for each in (one, other))
    return first, second


def is_repeatable(one: Recording, again: Recording) -> bool:
    """Up to the first loss, which a nudge cannot move far."""
    first = next((place for place in one.values if place[0] != WEIGHT), None)
    early = [place for place in one.values if place[1] == AT_THE_START or place == first]
    return all(_distance(one.values[at], again.values.get(at)) <= 5 * _allowed(at, one) for at in early)


def explain(found: list[Difference], several: Recording, devices: int, *, repeatable: bool) -> tuple[str, str]:
    """The likely cause, and its cure."""
    if not repeatable:
        return (
            "Two runs on one device differ too, so the function uses random numbers that the global seed does not "
            "control.",
            "Give a seed to each generator that it makes, as in `np.random.default_rng(0)`.",
        )
    trains_alike = all(each.place[0] == LOGGED for each in found)
    if not several.splits_batches and not trains_alike:
        return (
            f"Each rank takes a whole batch, so a step on {devices} devices has {devices} times the samples.",
            "Leave `split_batches=False` out.",
        )
    if several.has_batch_norm_in_pieces:
        return (
            "BatchNorm sees one piece of the batch at a time. Under a plain Trainer it sees the whole batch.",
            "Leave `micro_batch_size` out, if the batch fits. Or set it to a number: the result then differs from a "
            "plain Trainer's, but is the same on any number of devices.",
        )
    if several.has_noisy_data:
        return (
            "The dataset draws random numbers. It draws different ones when a batch is divided, as it would with "
            "another seed.",
            "Compare once with augmentation off. To get the same result on any number of devices, set "
            "`micro_batch_size` to a number.",
        )
    if warning := next((each for each in several.warnings if "The result is right" not in each), None):
        return warning, "Follow the advice at the end of that warning."
    return (
        "The code is written for DDP, or it treats some samples in a way that did not show in the rehearsals (test "
        "runs of the step on a few samples).",
        "The fit's first log lines say how it divided the work. If they say that it divided the whole step, please "
        "report this as a bug.",
    )


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare_devices` has found. It prints as a table."""

    devices: int
    device: str
    compared: int
    differences: list[Difference]
    cause: str = ""
    cure: str = ""

    @property
    def same(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.same

    def __repr__(self) -> str:
        where = f"on 1 and on {self.devices} {'GPUs' if self.device == 'cuda' else 'CPU ranks'}"
        if self.same:
            return f"The same {where}: {self.compared} losses, weights and logged values agree up to rounding."
        rows = [("First difference", "When", "On 1", f"On {self.devices}")]
        for kind in (LOSS, WEIGHT, LOGGED):
            if first := next((each for each in self.differences if each.place[0] == kind), None):
                numbers = ["missing" if each is None else f"{each:.8g}" for each in first[1:]]
                rows.append((f"{kind} {first.place[2]}", first.place[1], numbers[0], numbers[1]))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        advice = [textwrap.fill(text, 120) for text in (f"Likely cause: {self.cause}", f"Cure: {self.cure}")]
        return "\n".join([f"Not the same {where}.", "", *table, "", *advice])
