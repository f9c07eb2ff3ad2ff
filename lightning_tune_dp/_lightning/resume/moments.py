"""A fit's changes at each moment that a resumed fit goes through again.

Those are the requests for the "train" and "val" loaders, the "set-up" of the former, the start of the "pass" over them,
and "now".
"""

from collections.abc import Container
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.resume import first_buffers, packing
from lightning_tune_dp._lightning.resume.changes import FitChanges
from lightning_tune_dp._lightning.resume.late_loading import LateLoading, mark_of_the_start
from lightning_tune_dp._lightning.resume.packing import Packed
from lightning_tune_dp._lightning.resume.sources import Sources
from lightning_tune_dp._lightning.resume.weights import FirstWeights
from lightning_tune_dp._ranks.transport.channel import Channel


class Moments:
    def __init__(self, trainer: Trainer) -> None:
        self.stored: dict[str, Any] | None = None
        """The content of the file of changes, as last taken or loaded."""
        self.is_own = True
        """As against another trial's, under PBT."""
        self.has_begun = False
        self.until_it_begins = ExitStack()
        self._trainer = trainer
        self._changes: FitChanges | None = None
        self._packed: dict[str, Packed] = {}
        self._asked_for_early: dict[str, Any] = {}
        """Before the record began, as by `estimated_stepping_batches`."""
        self._sources: Sources | None = None
        self._late: LateLoading | None = None
        self._start: bytes | None = None
        self._first_buffers: dict[str, Any] = {}
        self._is_resumed = False
        self._made_from_weights: set[str] = set()
        """The loaders that were last asked for in mid-fit, by code that read the weights."""

    def __getstate__(self) -> dict[str, Any]:
        """A rank that joins in mid-fit has no record, and is resumed from rank 0's."""
        return vars(self) | {"stored": self.stored and {}, "_changes": None, "_packed": {}, "_sources": None}

    def go_on_from(self, stored: dict[str, Any] | None, late: LateLoading | None, *, is_own: bool) -> None:
        self.stored, self._late, self.is_own, self._is_resumed = stored, late, is_own, True
        if stored is not None:
            self._packed = packing.of_one_rank(stored, self._trainer.global_rank, self._trainer.world_size)

    def note_the_start(self) -> None:
        """Once the user's hooks have loaded something ahead of the record, every later resume needs them to."""
        late = self._late
        self._first_buffers = late.first_buffers if late else first_buffers.marks_of(self._trainer.lightning_module)
        if not self._is_resumed:
            self._start = mark_of_the_start(self._trainer)
        elif self.stored and late is not None and late.starts_alike:
            self._start = self.stored["start"]

    def begin_the_record(self) -> None:
        withheld = self.stored["weights"]["withheld"] if self.stored else ()
        weights = FirstWeights(self._trainer.lightning_module, withheld)
        self._changes = FitChanges(self._trainer, weights)
        while self._asked_for_early:
            name, loaders = self._asked_for_early.popitem()
            if name in self._packed:  # they have been reloaded since
                Position(self._trainer).forget_train_loaders()
            else:
                self._changes.add_loaders(name, loaders)
                self.note_sources("set-up")

    def close(self) -> None:
        if self._changes is not None:
            self._changes.close()

    @property
    def first_weights(self) -> FirstWeights | None:
        return self._changes.weights if self._changes else None

    # The loaders

    def of_a_request(self, name: str) -> AbstractContextManager[None]:
        if self._changes is None or not self.has_begun:
            return nullcontext()
        self._packed[name] = self._changes.pack(name)[0]
        self._made_from_weights.discard(name)
        return self._changes.weights.noting_reads(lambda: self._made_from_weights.add(name))

    def go_to_request(self, name: str) -> bool:
        """False if it is too early for that."""
        if self._changes is not None and name in self._packed:
            self._changes.restore(self._packed[name], is_own=self.is_own)
        return self._changes is not None or name not in self._packed

    def add_loaders(self, name: str, loaders: Any) -> None:
        if self._changes is None:
            self._asked_for_early[name] = loaders
        else:
            self._changes.add_loaders(name, loaders)

    def load_the_data_module(self) -> None:
        if self._late is not None:
            self._late.load_the_data_module()

    def sources_now(self) -> Sources:
        self._sources = Sources(self._trainer, lightning_data.loaders_of(self._trainer.fit_loop))
        return self._sources

    def note_sources(self, moment: str) -> None:
        if self._changes is None or not (parts := self.sources_now().parts):
            return
        if "now" in self._packed:
            self._changes.keep_copies(parts)
        else:
            self._packed[moment] = self._changes.pack(moment, among=parts)[0]

    def rewind_sources(self, moment: str) -> None:
        if self._changes is not None and self._sources is not None and moment in self._packed:
            self._changes.rewind(self._packed[moment], self._sources.parts, is_own=self.is_own)

    # Now

    def around_the_sanity_check(self) -> AbstractContextManager[None]:
        return self._changes.around_the_sanity_check() if self._changes else nullcontext()

    def begin(self) -> bool:
        """Once the hooks at the start have run. Returns whether it has restored the stored changes."""
        self.has_begun = True
        with self.until_it_begins:
            return self._restore()

    def _restore(self) -> bool:
        if self._changes is None:
            return False
        self._changes.note_first_epoch()
        late, self._late = self._late, None
        if late is None:
            return False
        self._changes.first_optimizers.bind_inner_schedulers()
        late.call_the_hooks()
        has_other_keys = bool(self._changes.weights.replaced())  # as after pruning, which the fit may have undone
        late.load_the_weights(strict=not has_other_keys)
        with late.keeping_configured_buffers():
            self._changes.restore(self._packed.pop("now"), is_own=self.is_own)
        if has_other_keys:
            late.load_the_weights(strict=False)
        return True

    def take(self, channel: Channel | None, in_use: Container[str], *, epoch_ended: bool, is_first_pass: bool) -> None:
        """Every rank calls this. Rank 0 then has all in `stored`.

        `in_use` names the loaders that are not about to be asked for again, and `is_first_pass` is of the training's.
        """
        own, unstored, replaced = dict(self._packed), list[str](), list[str]()
        if self._changes is not None:
            own["now"], unstored = self._changes.pack("now")
            replaced = self._changes.weights.replaced()
        unstored += [
            f"the weights from which the {name} loaders were made" for name in self._made_from_weights if name in in_use
        ]
        if (sources := self._sources) is not None:
            drawn_on = [] if epoch_ended else sources.changed_by_the_training()[:1]
            unstored += [f"the past values of `{name}`, on which this epoch's batches depend" for name in drawn_on]
            unstored += sources.lasting(loaders_are_new="train" not in in_use or (is_first_pass and not epoch_ended))
        self.stored = packing.of_all_ranks(own, channel) | {"replaced_weights": replaced, "start": self._start}
        self.stored["first_buffers"] = self._first_buffers
        everyone = channel.collect(unstored, "naming what cannot be stored") if channel else [unstored]
        self.stored["unstored"] = sorted({name for theirs in everyone for name in theirs})
