"""Loading and collating for a test, to see whether that may be done in parts. It leaves no trace."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from lightning_tune_dp._lightning.data import sample_copies
from lightning_tune_dp._lightning.data.collating import generators_among
from lightning_tune_dp._lightning.effects import record
from lightning_tune_dp._lightning.effects.of_data import record_of_data
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.ownership import library_of
from lightning_tune_dp._ranks.transport.digests import digest

Collate = Callable[[Any], Any]
_PAIRS_TO_TRY = 6


def collated_or_none(collate: Collate, samples: Any) -> Any:
    """What fails on a part is tried on the whole batch, and raises there if it is a real fault."""
    with suppress(Exception):
        return collate(samples)
    return None


def loaded_and_changed(dataset: Any, load: Callable[[], Any]) -> tuple[Any, str]:
    """The text names what loading has changed. A harmless change, as to a cache, is neither named nor undone."""
    with record_of_data(objects := {"dataset": dataset}) as before:
        first = load()
        if not (changes := before.results()):
            return first, ""
        with record_of_data(objects) as later:
            if digest(first) == digest(load()) and all(map(_is_a_note, later.results())):
                return first, ""
        before.undo()
        return first, changes[0].place.name


def _is_a_note(change: record.Change) -> bool:
    """A list that only grows, such as one of the indices that this rank has read."""
    return change.key is record.WHOLE and type(change.new) is list and len(change.new) > len(change.old)


def collated_and_changed(collate: Collate, groups: list[Any]) -> tuple[list[Any], str]:
    """What only the first call changes, as a tokenizer's settings, does not count."""
    made, changes, function = [], list[record.Change](), {"collate_fn": collate}
    for samples in groups:  # each from the same state, as on its own rank, or a vocabulary would pass for a cache
        with record_of_data(function) as at_first:
            again = sample_copies.shallow(samples)
            made.append(collated_or_none(collate, samples))
            if at_first.results():
                with record_of_data(function) as later:
                    collated_or_none(collate, again)
                    changes += later.results()
            at_first.undo()
    return made, changes[0].place.name if changes else ""


def sorts(collate: Collate, samples: Any) -> bool:
    """By chance a few samples are often in order, but two give the same batch both ways round only if it sorts."""

    def collated(*pair: Any) -> bytes:
        return digest(collated_or_none(collate, sample_copies.deep(list(pair))))

    first, *rest = samples[: _PAIRS_TO_TRY + 1] if isinstance(samples, list) and samples else [None]
    with record_of_data({"collate_fn": collate}) as before:
        alike = (each for each in rest if collated(first, each) == collated(each, first))
        is_sorted = any(collated(first, each) != collated(first, first) for each in alike)
        before.undo()
    return is_sorted


def needs_its_worker(collate: Collate, samples: list[Any]) -> bool:
    """In a loader's worker: whether it asks which one that is, or keeps a state, of which each has its own."""
    has_asked = False

    def note(frame: FrameType, *_: Any) -> None:
        nonlocal has_asked
        if frame.f_code is get_worker_info.__code__ and frame.f_back is not None:
            has_asked |= library_of(frame.f_back.f_code.co_filename) != "torch"

    profiler = sys.getprofile()
    with randomness.seeded("a test", generators=generators_among([collate])):
        sys.setprofile(note)
        try:
            _, changed = collated_and_changed(collate, [sample_copies.deep(samples)])
        finally:
            sys.setprofile(profiler)
    return has_asked or bool(changed)
