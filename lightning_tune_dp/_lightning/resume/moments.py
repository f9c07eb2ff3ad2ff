"""A fit's changes at each moment that a resumed fit goes through again.

Those are the requests for the "train" and "val" loaders, the "set-up" of the former, the start of the "pass" over them,
and "now".
"""

from typing import Any

from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.resume import packing
from lightning_tune_dp._lightning.resume.changes import FitChanges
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
        self._trainer = trainer
        self._changes: FitChanges | None = None
        self._packed: dict[str, Packed] = {}
        self._asked_for_early: dict[str, Any] = {}
        """Before the record began, as by `estimated_stepping_batches`."""
        self._sources: Sources | None = None
        self._data_state: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A rank that joins in mid-fit has no record, and is resumed from rank 0's."""
        return vars(self) | {"stored": self.stored and {}, "_changes": None, "_packed": {}, "_sources": None}

    def go_on_from(self, stored: dict[str, Any] | None, data_state: dict[str, Any] | None, *, is_own: bool) -> None:
        self.stored, self._data_state, self.is_own = stored, data_state, is_own
        if stored is not None:
            self._packed = packing.of_one_rank(stored, self._trainer.global_rank, self._trainer.world_size)

    def begin_the_record(self) -> None:
        withheld = self.stored["weights"]["withheld"] if self.stored else ()
        weights = FirstWeights(self._trainer.lightning_module, withheld)
        self._changes = FitChanges(self._trainer, weights, is_resumed="now" in self._packed)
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

    def note_request(self, name: str) -> None:
        if self._changes is not None and self.has_begun:
            self._packed[name] = self._changes.pack(name)[0]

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

    def begin(self) -> bool:
        """Once the hooks at the start have run. Returns whether it has restored the stored changes."""
        self.has_begun = True
        if self._changes is None:
            return False
        self._changes.note_first_epoch(is_own=self.is_own)
        if "now" not in self._packed:
            return False
        data_state, self._data_state = self._data_state, None
        if data_state is not None:
            self._trainer.datamodule.load_state_dict(data_state)  # type: ignore[attr-defined]
        self._changes.restore(self._packed.pop("now"), is_own=self.is_own)
        return True

    def take(self, channel: Channel | None, *, epoch_ended: bool) -> None:
        """Every rank calls this. Rank 0 then has all in `stored`."""
        own, unstored, replaced = dict(self._packed), list[str](), list[str]()
        if self._changes is not None:
            own["now"], unstored = self._changes.pack("now")
            replaced = self._changes.weights.replaced()
        if self._sources is not None and not epoch_ended:
            drawn_on = self._sources.changed_by_the_training()[:1]
            unstored += [f"{name} (from which this epoch's batches are drawn)" for name in drawn_on]
        self.stored = packing.of_all_ranks(own, channel) | {"replaced_weights": replaced}
        everyone = channel.collect(unstored, "naming what cannot be stored") if channel else [unstored]
        self.stored["unstored"] = sorted({name for theirs in everyone for name in theirs})
