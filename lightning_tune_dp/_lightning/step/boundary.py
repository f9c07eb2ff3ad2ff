"""Where the ranks meet between the steps, to be one device again."""

from typing import NamedTuple

from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_size import PieceSize
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.training import TrainingLoop
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process.randomness import RandomState


class Requests(NamedTuple):
    """Any rank's wish is everyone's."""

    stop: bool
    sigterm: bool
    regroup: bool


class Boundary:
    def __init__(
        self,
        trainer: Trainer,
        loop: TrainingLoop,
        call: Call,
        noise: Noise,
        notices: Notices,
        piece_size: PieceSize | None,
    ) -> None:
        self.got_sigterm = False
        self.any_has_drawn = False
        self.wants_to_regroup = self.regroups = False
        """To go on with other ranks: rank 0's wish, and whether all have heard of it."""
        self._piece_size = piece_size
        self._trainer, self._loop, self._call, self._noise, self._notices = trainer, loop, call, noise, notices

    def requests(self) -> Requests:
        return Requests(bool(self._trainer.should_stop), self.got_sigterm, self.wants_to_regroup)

    def grant(self, everyone: list[Requests]) -> None:
        self._trainer.should_stop = any(requests.stop for requests in everyone)
        self.regroups = any(requests.regroup for requests in everyone)
        if any(requests.sigterm for requests in everyone):
            self._loop.note_sigterm()

    @property
    def pieces_depend_on_the_ranks(self) -> bool:
        """Whether the number of ranks decides which samples of a batch are run together."""
        is_pinned = self._piece_size is not None and self._piece_size.size(training=True) is not None
        return self._call.world_size > 1 and self._trainer.strategy.split_batches and not is_pinned  # type: ignore[attr-defined]

    def meet(self) -> None:
        """Afterwards all have rank 0's random numbers, the same requests and sizes, and their warnings are out."""
        call, piece_size = self._call, self._piece_size
        is_warned = self.pieces_depend_on_the_ranks and (piece_size is None or self._trainer.state.fn == "fit")
        if is_warned and self._notices.is_new("noise") and self._noise.is_drawn:
            self._notices.warn(
                "noise",
                "The steps or the dataset draw random numbers, as dropout, augmentation and sampling do. Each rank "
                "draws its own, so the result differs from one device's about as much as with another seed. With a "
                "number as `micro_batch_size` it is the same on any number of devices.",
            )
        own = (
            self.requests(),
            self._notices.take_unsaid(),
            None if call.rank else RandomState.capture(call.device),
            piece_size and (piece_size.found, self._noise.drawn_by_data),
        )
        requests, unsaid, states, pieces = zip(*call.channel.gather(own, "a meeting between the steps"), strict=True)
        for found, has_drawn in pieces if piece_size else ():
            piece_size.learn(dict(found))  # type: ignore[union-attr]
            self.any_has_drawn |= has_drawn
        self.grant(list(requests))
        self._noise.rejoin(states[0])
        for names, text in (entry for theirs in unsaid for entry in theirs if call.rank == 0):
            self._notices.warn_of(names, text)
