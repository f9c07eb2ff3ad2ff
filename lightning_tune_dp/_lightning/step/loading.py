"""Puts our loaders between Lightning's loops and the user's, where the user's code never sees them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data import dealing, evaluation_loaders, loaders, passes, training_loaders
from lightning_tune_dp._lightning.data.loaders import RankLoader
from lightning_tune_dp._lightning.data.piece_loading import PieceLoading
from lightning_tune_dp._lightning.data.worker_copies import WorkerCopies
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.data import Loop
from lightning_tune_dp._lightning.step.parts import Parts


class Loading:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._trainer = parts, parts.trainer
        self._batches_in_a_step: int = getattr(parts.trainer.strategy, "batches_in_a_step", 1)
        self._deal = self.may_deal = True
        self._rests: list[passes.Rest] = []
        self._zipped = False
        self._loop: Loop = None
        """The one whose loaders are being set up."""
        self._number = 0
        """How many of them have been."""
        self._earlier: list[Any] = []
        self._loaders: list[RankLoader] = []
        self.workers = WorkerCopies()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            self.may_deal = stack.enter_context(lightning_data.without_sampler_injection(self._trainer))
            self._deal = self.may_deal or self._parts.call.world_size == 1
            if self._parts.divides or self._parts.may_grow or self._batches_in_a_step > 1:
                stack.callback(self._give_back)
                for loop in lightning_data.loops_of(self._trainer):
                    stack.enter_context(lightning_data.request_seam(loop).wrapped(partial(self.request, loop)))
                    stack.enter_context(lightning_data.setup_seam(loop).wrapped(partial(self._set_up, loop)))
            yield

    def rests(self) -> list[passes.Rest]:
        return [each.rest() for each in lightning_data.loaders_of(self._trainer.fit_loop)]

    def take_up(self, rests: list[passes.Rest]) -> None:
        """For the training loaders that are set up next."""
        self._rests = list(rests)

    def request(self, loop: Loop, request: Callable[[], Any]) -> Any:
        self._parts.boundary.meet()
        given = request()
        if loop is self._trainer.fit_loop and self._batches_in_a_step > 1:
            given = loaders.with_joined_batches(given, self._batches_in_a_step)
        self._loop, self._zipped = loop, lightning_data.is_zipped(given)
        self._number = 0
        self._earlier = lightning_data.loaders_of(loop)
        _put_back(loop)  # it may be the same CombinedLoader again
        return given

    def process(self, loader: Any) -> Any:
        parts = self._parts
        if parts.may_grow and getattr(loader, "persistent_workers", False):
            self.workers.note(loaders.original_of(loader))
        if self._takes_iterator() if parts.divides else not self._is_kept_track_of(loader):
            return loader
        self._number += 1
        loader = loaders.original_of(loader)  # a CombinedLoader may serve two loops
        for current in self._earlier:
            if isinstance(current, RankLoader) and current.can_stand_for(loader):  # its persistent workers live on
                return current
        wrapped: RankLoader
        if not parts.divides:
            wrapped = passes.UndividedLoader(loader, parts.call, parts.noise, None)
        elif self._loop is self._trainer.fit_loop:
            self._note_batch_size(loader)
            dealer = dealing.Dealer(parts.call.world_size, parts.split_batches, parts.smallest_piece())
            wrapped = training_loaders.for_training(
                loader, parts.call, parts.noise, dealer, self._piece_loading(), deal=self._deal
            )
        else:
            wrapped = evaluation_loaders.for_evaluation(
                loader,
                parts.call,
                parts.noise,
                self._piece_loading(),
                deal=self._deal,
                zipped=self._zipped,
            )
        if parts.may_grow and isinstance(wrapped, passes.PassLoader):
            wrapped.next_pass, wrapped.workers = self._rests.pop(0) if self._rests else None, self.workers
        self._loaders.append(wrapped)
        return wrapped

    def _is_kept_track_of(self, loader: Any) -> bool:
        """On one rank without pieces."""
        if not (self._parts.may_grow and self._loop is self._trainer.fit_loop and loaders.has_indices(loader)):
            return False
        return not (loaders.shards_itself(loader, self._parts.call) or self._reads_by_itself("training_step"))

    def _reads_by_itself(self, step: str) -> bool:
        return "dataloader_iter" in inspect.signature(getattr(self._trainer.lightning_module, step)).parameters

    @property
    def _stage(self) -> str:
        trainer = self._trainer
        stages = {trainer.fit_loop: "train", trainer.test_loop: "test", trainer.predict_loop: "predict"}
        return stages.get(self._loop, "validation")

    def _piece_loading(self) -> PieceLoading | None:
        parts, training = self._parts, self._loop is self._trainer.fit_loop
        if not (parts.split_batches if training else parts.piece_size):
            return None
        trainer, plan, rank, ranks = self._trainer, parts.plans[self._stage], parts.call.rank, parts.call.world_size

        def foresee(samples: int, is_collated_by_torch: bool) -> list[range]:
            if not (is_collated_by_torch or plan.findings):  # a worker's `collate_fn` may count its calls
                return [range(samples)]
            number = trainer.fit_loop.epoch_loop.total_batch_idx + 2 if training else plan.next_try
            spans = parts.spans(samples, ranks if training else 1, training=training)
            return dealing.own_or_stand_in(spans, rank * training) if plan.tries_the_step(number) else [range(samples)]

        name = "training data" if training else "evaluation data", self._number
        pins_noise = parts.piece_size is not None and not (parts.piece_size.is_automatic and training)
        fixed = parts.piece_size and not parts.piece_size.is_automatic and parts.piece_size.size(training=training)
        return PieceLoading(
            parts.noise, name, foresee, plan.tried_at_any_cut, pins_noise=pins_noise, never_cut=fixed or 0
        )

    def _note_batch_size(self, loader: Any) -> None:
        parts, ranks = self._parts, self._parts.call.world_size
        size = getattr(loaders.index_source(loader), "batch_size", None) if isinstance(loader, DataLoader) else None
        if not (isinstance(size, int) and parts.split_batches and self._deal and self._number == 1):
            return
        parts.usual_batch, sampler = size, loaders.distributed_sampler_of(loader)
        idle = parts.spans(size, ranks, training=True).count([])
        if idle and not parts.may_grow and (sampler is None or sampler.num_replicas == 1):
            piece = parts.piece_size and parts.piece_size.size(training=True)
            cure = (
                f"`micro_batch_size={size // ranks}` or less"
                if piece and size >= ranks
                else f"`batch_size={ranks}` or more"
            )
            parts.notices.warn(
                "small batch",
                f"A batch of {size}{f' in pieces of {piece}' if piece else ''} cannot occupy {ranks} ranks, "
                f"so some stay idle. Pass {cure}, or use fewer devices.",
            )

    def _takes_iterator(self) -> bool:
        step = "training_step" if self._stage == "train" else f"{self._stage}_step"
        if not self._reads_by_itself(step):
            return False
        if self._parts.piece_size is not None or self._parts.loss_weight is not None:
            raise ValueError(
                f"`{step}` takes `dataloader_iter` and reads its own batches, so they cannot be cut into pieces or "
                "weighted. Let it take a batch, or leave out `micro_batch_size` and `loss_weight`."
            )
        if self._deal:
            raise ValueError(
                f"`{step}` takes `dataloader_iter`, so its batches cannot be dealt out to the ranks. Shard the data "
                "yourself, and pass `Trainer(use_distributed_sampler=False)`."
            )
        return True

    def _set_up(self, loop: Loop, set_up: Callable[[], None]) -> None:
        self._loop = None
        set_up()
        if self._loop is None:
            return
        self._parts.boundary.meet()  # rank 0 may have read a sampler
        iterated = lightning_data.loaders_of(loop)
        lightning_data.set_loaders(loop, list(map(loaders.original_of, iterated)), iterated)
        current = [
            each for other in lightning_data.loops_of(self._trainer) for each in lightning_data.loaders_of(other)
        ]
        in_use = set(map(id, current))
        self.workers.keep_only(map(loaders.original_of, current))
        for loader in self._loaders:
            if id(loader) not in in_use:
                loader.close()
        self._loaders = [each for each in self._loaders if id(each) in in_use]

    def _give_back(self) -> None:
        self.workers.keep_only([])
        for loop in lightning_data.loops_of(self._trainer):
            _put_back(loop)
        for loader in self._loaders:
            loader.close()


def _put_back(loop: Loop) -> None:
    own = list(map(loaders.original_of, lightning_data.loaders_of(loop)))
    lightning_data.set_loaders(loop, own, own)
