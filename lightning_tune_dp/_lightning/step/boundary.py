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

    def meet(self) -> None:
        """Afterwards all have rank 0's random numbers, the same requests and sizes, and their warnings are out."""
        call, piece_size = self._call, self._piece_size
        own = (
            self.requests(),
            self._notices.take_unsaid(),
            None if call.rank else RandomState.capture(call.device),
            (piece_size.found if piece_size else {}, self._noise.has_drawn),
        )
        requests, unsaid, states, pieces = zip(*call.channel.gather(own, "a meeting between the steps"), strict=True)
        for found, has_drawn in pieces:
            if piece_size is not None:
                piece_size.learn(dict(found))
            self.any_has_drawn |= has_drawn
        self.grant(list(requests))
        self._noise.rejoin(states[0])
        for names, text in (entry for theirs in unsaid for entry in theirs if call.rank == 0):
            self._notices.warn_of(names, text)
