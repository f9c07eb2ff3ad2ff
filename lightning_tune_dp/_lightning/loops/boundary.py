"""Where the ranks meet between the steps, to be one device again."""

from typing import NamedTuple

from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.training import TrainingLoop
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process.randomness import RandomState


class Wishes(NamedTuple):
    """Any rank's wish is everyone's."""

    stop: bool
    sigterm: bool


class Boundary:
    def __init__(self, trainer: Trainer, loop: TrainingLoop, call: Call, noise: Noise, notices: Notices) -> None:
        self.got_sigterm = False
        self._trainer, self._loop, self._call, self._noise, self._notices = trainer, loop, call, noise, notices

    def wishes(self) -> Wishes:
        return Wishes(bool(self._trainer.should_stop), self.got_sigterm)

    def grant(self, everyone: list[Wishes]) -> None:
        self._trainer.should_stop = any(wishes.stop for wishes in everyone)
        if any(wishes.sigterm for wishes in everyone):
            self._loop.note_sigterm()

    def meet(self) -> None:
        """Afterwards all ranks have rank 0's random numbers and the same wishes, and their warnings are out."""
        call = self._call
        if self._trainer.strategy.split_batches and self._notices.is_new("noise") and self._noise.is_drawn:  # type: ignore[attr-defined]
            self._notices.warn(
                "noise",
                "The steps or the dataset draw random numbers, as dropout, augmentation and sampling do. Each rank "
                "draws its own, so even with `split_batches=True` the result differs from one device's about as much "
                "as with another seed. Compare trials on the same number of devices.",
            )
        own = self.wishes(), self._notices.take_unsaid(), None if call.rank else RandomState.capture(call.device)
        wishes, unsaid, states = zip(*call.channel.gather(own, "a meeting between the steps"), strict=True)
        self.grant(list(wishes))
        self._noise.rejoin(states[0])
        for names, text in (entry for theirs in unsaid for entry in theirs if call.rank == 0):
            self._notices.warn_of(names, text)
