"""Attributes that a step only reads, and for which the ranks hold different values.

They are not mended as weights are, since one may hold the rank on purpose. Paths and times differ too, and do no harm.
"""

from collections.abc import Iterator
from typing import Any

from torchmetrics import Metric

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.user_code import Reading
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest

_CLOCKS = ("time", "perf_counter", "monotonic")
_DEEPEST = 3


def differing(channel: Channel, reach: Reach, code: Reading) -> list[str]:
    """Every rank calls this. Of numbers, arrays, and flat lists and dicts."""
    is_timed = not code.names.isdisjoint(_CLOCKS)
    own = {
        name: value if type(value) is int else digest(_in_order(value))
        for name, value in _named_by(code, reach, _DEEPEST)
        if kind_of(type(value)) is Kind.ARRAY or _is_a_table(value) or type(value) in (bool, int, float, type(None))
        if not (is_timed and (type(value) is float or _is_a_table(value)))
    }
    everyone = channel.gather(own, "comparing attributes")
    columns = {name: [theirs.get(name) for theirs in everyone] for name in everyone[0]}
    return [name for name, each in columns.items() if len(set(each)) > 1 and each != list(range(len(everyone)))]


def in_another_order(channel: Channel, reach: Reach, code: Reading) -> list[str]:
    """Every rank calls this. Lists and dicts with the same entries in other places, as made from a set of strings."""
    tables = {name: value for name, value in _named_by(code, reach, 0) if _is_a_table(value)}
    own = {
        name: (digest(_in_order(each)), digest(sorted(map(repr, _entries_of(each))))) for name, each in tables.items()
    }
    first, *others = channel.gather(own, "comparing attributes")
    pairs = ((name, ours, theirs[name]) for name, ours in first.items() for theirs in others if name in theirs)
    return list(dict.fromkeys(name for name, ours, theirs in pairs if ours[0] != theirs[0] and ours[1] == theirs[1]))


def _named_by(code: Reading, reach: Reach, deepest: int) -> Iterator[tuple[str, Any]]:
    """A dict of which the code names some keys is a config, and down to that depth only those entries count."""
    names = code.names - code.appended - code.assigned

    def within(path: str, table: dict[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in ((name, value) for name, value in table.items() if name in names):
            if isinstance(value, dict) and depth < deepest and not code.names.isdisjoint(value.keys()):
                yield from within(f"{path}.{name}", value, depth + 1)
            else:
                yield f"{path}.{name}", value

    trainer: Any = reach.roots["trainer"]
    for path, holder in (reach.layers | reach.roots).items():
        if not (holder is trainer or holder is trainer.progress_bar_callback or isinstance(holder, Metric)):
            yield from within(path, getattr(holder, "__dict__", {}), 0)
    if isinstance(hparams := trainer.lightning_module.hparams, dict):
        yield from within("model.hparams", hparams, 1)


def _is_a_table(value: Any) -> bool:
    is_a_container = kind_of(type(value)) in (Kind.MAPPING, Kind.SEQUENCE, Kind.TUPLE)
    return is_a_container and all(map(walk.is_constant, _entries_of(value)))


def _entries_of(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _in_order(value: Any) -> Any:
    return sorted(value.items(), key=repr) if isinstance(value, dict) else value
