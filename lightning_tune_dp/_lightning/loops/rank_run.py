"""One rank's part in one call of a Trainer: everything that is attached to it for that time."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.nn import BatchNorm1d

from lightning_tune_dp._lightning.data import evaluation_loaders, training_loaders
from lightning_tune_dp._lightning.data.loaders import RankLoader
from lightning_tune_dp._lightning.internals.lightning_internals import Inside, replaced
from lightning_tune_dp._lightning.loops.collectives import Collectives
from lightning_tune_dp._lightning.loops.evaluation import Evaluation
from lightning_tune_dp._lightning.loops.training import Training
from lightning_tune_dp._lightning.metrics import metric_objects
from lightning_tune_dp._lightning.metrics.logged_values import LoggedValues
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process import randomness


class RankRun:
    def __init__(self, trainer: Any, call: Call) -> None:
        self.call = call
        self.inside = Inside(trainer)
        self.collectives = Collectives(call)
        self.logged = LoggedValues(self.inside, call.channel)
        self.training = Training(self.inside, call, self.logged, self.collectives)
        self.evaluation = Evaluation(self.inside, call, self.logged, self.collectives)
        self._trainer = trainer
        self._deal = True
        self._zipped = False
        self._loop: Any = None
        self._loaders: list[RankLoader] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        inside = self.inside
        with ExitStack() as stack:
            self._deal = stack.enter_context(inside.without_sampler_injection())
            stack.enter_context(self.logged.attached())
            if self.call.seat.world_size > 1:
                stack.enter_context(inside.without_sigterm_broadcast())
                stack.enter_context(inside.checkpoint_choice.wrapped(self._choose_checkpoint))
                stack.enter_context(self.training.attached())
                stack.enter_context(self.evaluation.attached())
                stack.enter_context(replaced(self.call, "exchange", self.collectives.exchange))
                stack.callback(metric_objects.release, self._trainer.lightning_module)
                stack.callback(self._give_loaders_back)
                for loop in inside.data_loops:
                    request, set_up = inside.loader_seams(loop)
                    stack.enter_context(request.wrapped(partial(self._request_loaders, loop)))
                    stack.enter_context(set_up.wrapped(partial(self._set_up_loaders, loop)))
                    stack.enter_context(replaced(loop, "inference_mode", False))  # gloo cannot write to such tensors
            yield

    def _choose_checkpoint(self, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """ "last" means looking at the disk, which other nodes may not share."""
        return self.call.channel.gather(choose(*args, **kwargs) if self.call.seat.rank == 0 else None)[0]

    def align_random_state(self) -> None:
        """Code that builds data or layers, such as `random_split`, must draw the same numbers on every rank."""
        call = self.call
        state = call.channel.broadcast(None if call.seat.rank else randomness.RandomState.capture(call.device))
        if call.seat.rank and state is not None:
            state.restore(call.device)

    def diverge_random_state(self) -> None:
        """Steps must draw different noise. Rank 0 keeps the caller's generators, as one device would."""
        if self.call.seat.rank:
            randomness.diverge(self.call.seat.rank, self._trainer.global_step)

    def _request_loaders(self, loop: Any, request: Callable[[], Any]) -> Any:
        self.align_random_state()
        loaders = request()
        self.diverge_random_state()
        self._loop, self._zipped = loop, self.inside.is_zipped(loaders)
        return loaders

    def process_loader(self, loader: Any) -> Any:
        if self.call.seat.world_size == 1 or self._takes_iterator():
            return loader
        if isinstance(loader, RankLoader):  # in a CombinedLoader that is being reloaded
            loader = loader.original
        if self._loop is self._trainer.fit_loop:
            split = self._trainer.strategy.split_batches
            wrapped = training_loaders.for_training(
                loader, self.call, deal=self._deal, split_batches=split, smallest=self._smallest_slice()
            )
        else:
            wrapped = evaluation_loaders.for_evaluation(loader, self.call, deal=self._deal, read_all=self._zipped)
        self._loaders.append(wrapped)
        return wrapped

    def _takes_iterator(self) -> bool:
        module = self._trainer.lightning_module
        loops = (self._trainer.fit_loop, self._trainer.test_loop, self._trainer.predict_loop)
        step = dict(zip(loops, ("training_step", "test_step", "predict_step"), strict=True)).get(
            self._loop, "validation_step"
        )
        if "dataloader_iter" not in inspect.signature(getattr(module, step)).parameters:
            return False
        if self._deal:
            raise ValueError(
                f"`{step}` takes `dataloader_iter`, so its batches cannot be dealt out to the ranks. Shard the data "
                "yourself, and pass `Trainer(use_distributed_sampler=False)`."
            )
        return True

    def _smallest_slice(self) -> int:
        """BatchNorm1d cannot train on one sample of plain features."""
        layers = self._trainer.lightning_module.modules()
        return 2 if any(isinstance(layer, BatchNorm1d) and layer.training for layer in layers) else 1

    def _set_up_loaders(self, loop: Any, set_up: Callable[[], None]) -> None:
        set_up()
        iterated = self.inside.loaders_of(loop)
        self.inside.set_loaders(
            loop, [each.visible if isinstance(each, RankLoader) else each for each in iterated], iterated
        )
        in_use = [loader for other in self.inside.data_loops for loader in self.inside.loaders_of(other)]
        for loader in [each for each in self._loaders if not any(each is used for used in in_use)]:
            loader.close()
            self._loaders.remove(loader)

    def _give_loaders_back(self) -> None:
        for loop in self.inside.data_loops:
            own = [each.original if isinstance(each, RankLoader) else each for each in self.inside.loaders_of(loop)]
            self.inside.set_loaders(loop, own, own)
        for loader in self._loaders:
            loader.close()
