"""What keeps a place in the data from one pass to the next, where no checkpoint can get at it."""

import dis
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.effects.flags import JUMPS
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.walk import Node


def among(nodes: Iterable[Node]) -> Iterator[str]:
    """The iterators that samplers and streams hold."""
    for node in (each for each in nodes if each.kind is Kind.ITERATOR):
        holder = next((each for each in node.lineage() if each.owner is not None), None)
        if holder is not None and not _is_set_by_iter(holder.owner, holder.key):
            yield _name_of(holder.owner, holder.key)


def in_loader(loader: Any, *, is_new: bool) -> Iterator[str]:
    """A loader `is_new` if it is in its first pass, or about to be replaced."""
    if kind_of(type(loader)) is Kind.ITERATOR and not is_new:
        yield f"the place in the {type(loader).__name__} that is the training loader"
    if not isinstance(loader, DataLoader) or loaders.is_stateful(loader):
        return
    if type(loader).__iter__ is not DataLoader.__iter__:  # as one that keeps its workers by never ending
        held = (name for name, each in vars(loader).items() if isinstance(each, Iterator) and name != "_iterator")
        yield from (_name_of(loader, name) for name in held if not _is_set_by_iter(loader, name))
    if loader.persistent_workers and isinstance(loader.dataset, IterableDataset) and not is_new:
        yield from (_name_of(loader.dataset, name) for name in _carried_on_by_iter(loader.dataset))


def _name_of(owner: object, attribute: Any) -> str:
    return f"{type(owner).__name__}.{attribute}"


def _steps_of_iter(owner: object) -> list[dis.Instruction]:
    code = getattr(getattr(type(owner), "__iter__", None), "__code__", None)
    return list(dis.get_instructions(code)) if code else []


def _is_set_by_iter(owner: object, attribute: Any) -> bool:
    """At the start of every pass, under no condition."""
    skipped_until = 0
    for step in _steps_of_iter(owner):
        if step.opname == "STORE_ATTR" and step.argval == attribute and step.offset >= skipped_until:
            return True
        if step.opname in ("YIELD_VALUE", "RETURN_VALUE"):
            break
        if step.opcode in JUMPS:
            skipped_until = max(skipped_until, step.argval)
    return False


def _carried_on_by_iter(owner: object) -> list[str]:
    """The attributes that it reads and then assigns, as in `self.epoch += 1`."""
    uses = [(step.argval, step.opname) for step in _steps_of_iter(owner) if step.opname in ("LOAD_ATTR", "STORE_ATTR")]
    first = dict(reversed(uses))
    return sorted({name for name, use in uses if use == "STORE_ATTR" and first[name] == "LOAD_ATTR"})
