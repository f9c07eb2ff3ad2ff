"""Follows a fit, so that it can be captured between any two steps, and taken up from there by other processes.

An iterator cannot be saved. So the generators are noted as the loaders are asked for and started. A resumed fit does
the same again from those states, reads past the batches that are done, and then takes up the last state.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.folders import last_logged
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.internals.training import Fetcher
from lightning_tune_dp._lightning.resume import format_2, gradients, sources, steps, weight_averaging
from lightning_tune_dp._lightning.resume.draw_state import DrawState, DrawStates, tensors_among
from lightning_tune_dp._lightning.resume.moments import Moments
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._upstream import Seam, replaced

Snapshot = dict[str, Any]
"""Plain values and tensors. Users store it, as docs/failures-and-resume.md describes."""


class Snapshots:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._position = trainer, Position(trainer)
        self._draws = DrawStates(trainer, self._position)
        self._requests: dict[str, tuple[int, DrawState]] = {}
        """For "train" and "val", the epoch and the moment in which its loaders were asked for."""
        self._set_up: DrawState | None = None
        """The moment at which the training loaders were started, if that was ahead of the epoch."""
        self._pass: dict[int, DrawState] = {}
        """By the number of batches done: at the epoch's start, and wherever a loader may draw anew."""
        self.moments = Moments(trainer)
        self._is_training = False
        self._given: Snapshot | None = None
        self._to_repeat: set[str] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        position = self._position
        with ExitStack() as stack:
            for name, loop in position.loops.items():
                stack.enter_context(lightning_data.request_seam(loop).wrapped(partial(self._request, name)))
            for seam, wrapper in (
                (Seam(self._trainer.strategy, "setup"), self._set_up_strategy),
                (position.training, self._train),
                (position.batch, self._take_batch),
                (position.loaders_start, self._start_loaders),
                (position.epoch_start, self._start_epoch),
                (position.batches_reset, lambda reset: None if self._is_in_mid_epoch else reset()),
                (position.pass_start, self._start_pass),
                (position.validation, self._validate),
            ):
                stack.enter_context(seam.wrapped(wrapper))
            yield

    def _set_up_strategy(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        self.moments.note_the_start()
        set_up(trainer)
        self.moments.begin_the_record()

    def take_changes(self, *, epoch_ended: bool) -> None:
        """Every rank calls this. After training the model may have left its device, so the last ones stay."""
        if not self._is_training:
            return
        trainer, period = self._trainer, self._position.epochs_between_reloads
        ages = {name: trainer.current_epoch - since for name, (since, _) in self._requests.items()}
        is_over = epoch_ended and self._position.is_at_its_limit
        in_use = [name for name, age in ages.items() if not (is_over or 0 < period <= age)]
        self.moments.take(self._channel, in_use, epoch_ended=epoch_ended, is_first_pass=ages.get("train") == 0)

    @property
    def _channel(self) -> Channel | None:
        this_call = call.current()
        return this_call.channel if this_call is not None and this_call.has_trainer else None

    def take(self, *, epoch_ended: bool) -> Snapshot:
        """Every rank calls this, between two steps. Rank 0 gets the whole."""
        trainer, channel = self._trainer, self._channel
        is_manual = not trainer.lightning_module.automatic_optimization
        has_gradients = is_manual or (not epoch_ended and self._position.is_accumulating)
        logged: dict[str, Any] = {} if epoch_ended else steps.break_off(trainer)
        now = self._draws.capture(is_for_steps=True)
        own: dict[str, Any] = {"requests": dict(self._requests), "now": now, "logged": logged}
        if not epoch_ended:
            self._note_break()
            own |= {"set_up": self._set_up, "pass": dict(self._pass), "logged_how": steps.recipes_for(trainer, logged)}
        return {
            "epoch_ended": epoch_ended,
            "has_validated": self._position.has_validated,
            "ranks": channel.collect(own, "taking a snapshot") if channel else [own],
            "gradients": gradients.gradients_of(trainer) if has_gradients else {},
        }

    def go_on_from(self, snapshot: Snapshot | None) -> None:
        """Every rank calls this, once Lightning has loaded its own checkpoint and before it asks for the loaders."""
        self._given = snapshot
        if snapshot is None:
            return
        self._requests = dict(self._own["requests"])
        self._to_repeat = set(self._requests)

    @property
    def _own(self) -> dict[str, Any]:
        """On another number of ranks, what is the same on all is in rank 0's."""
        assert self._given is not None
        ranks: list[dict[str, Any]] = self._given["ranks"]
        return ranks[self._trainer.global_rank if len(ranks) == self._trainer.world_size else 0]

    @property
    def _is_in_mid_epoch(self) -> bool:
        return self._given is not None and not self._given["epoch_ended"]

    @property
    def _train_loaders(self) -> list[Any]:
        return lightning_data.loaders_of(self._trainer.fit_loop)

    def _request(self, name: str, request: Callable[[], Any]) -> Any:
        trainer, around, accumulated = self._trainer, ExitStack(), self._trainer.accumulate_grad_batches
        if name not in self._to_repeat:
            seen = {"samplers": {}, "global_step": trainer.global_step, "metrics": tensors_among(last_logged(trainer))}
            self._requests[name] = trainer.current_epoch, self._draws.capture() | seen
            around.enter_context(self.moments.of_a_request(name))
        elif self.moments.go_to_request(name):
            # `GradientAccumulationScheduler` has yet to start, and refuses any but the first value.
            around.callback(setattr, trainer, "accumulate_grad_batches", accumulated)
            epoch, then = self._requests[name]
            self._draws.restore(then)
            around.enter_context(self._position.in_epoch(epoch))
            if "global_step" in then:  # since format 3
                around.enter_context(self._position.at_step(then["global_step"], then["metrics"]))
        with around:
            given = request()
        self.moments.add_loaders(name, given)
        return given

    def _train(self, run: Callable[[], None]) -> None:
        with replaced(self, "_is_training", True):
            run()
            if (given := self._given) is not None:  # it is the fit's last, but weight averaging has its end yet to come
                with self._position.training_no_further():
                    with self._position.in_epoch(self._trainer.current_epoch - given["epoch_ended"]):
                        weight_averaging.set_up_again(self._trainer, epoch_ended=True)
                    self._begin()
                    self._draws.restore(self._own["now"])
            self._begin()
            if self.moments.stored is None:  # for a report that comes only after training
                self.take_changes(epoch_ended=True)

    def _begin(self) -> None:
        """Once the hooks at the start have run."""
        if not (self.moments.has_begun or self.moments.begin()) and self._given is not None:
            format_2.restore(self._trainer, self._given, self._own["now"]["generators"], is_own=self.moments.is_own)

    def _start_loaders(self, load_their_states: Callable[[], None]) -> None:
        # The data module's state may have theirs, which they use as they start.
        if any(map(loaders.is_stateful, self._train_loaders)):
            self.moments.load_the_data_module()
        self._set_up = self._draws.capture()
        self.moments.note_sources("set-up")
        load_their_states()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        position, trainer = self._position, self._trainer
        if (given := self._given) is None:
            self._begin()
            return start()
        if self._is_in_mid_epoch:
            weight_averaging.set_up_again(trainer, epoch_ended=False)
        position.stop_restarting()
        if "val" in self._to_repeat:
            position.set_up_validation()
        for loader in lightning_data.loaders_of(position.loops["val"]) if given["has_validated"] else ():
            if getattr(loader, "persistent_workers", False):  # starting them draws a number, which has been drawn
                iter(loader)
        self._begin()
        self._to_repeat.clear()
        for name, (epoch, _) in self._requests.items():
            position.note_request(name, epoch)
        gradients.give_gradients(trainer, given["gradients"])
        if self._is_in_mid_epoch:
            return position.tell_samplers_the_epoch()
        self._draws.restore(self._own["now"])
        return start()

    def _start_pass(self, start: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        if self._is_in_mid_epoch:
            self._read_on(fetcher)
        else:
            self._pass, before = {0: self._draws.capture()}, self._position.iterator_of(fetcher)
            self.moments.note_sources("pass")
            start(fetcher)
            if self._given is not None and self._position.iterator_of(fetcher) is before:
                iter(fetcher)  # as in any epoch but the first
            if self._position.iterator_of(fetcher) is not before:
                self._set_up = None
        self._given = None

    def _read_on(self, fetcher: Fetcher) -> None:
        assert self._given is not None
        own, done = self._own, self._position.batches_done
        self._set_up, self._pass = own["set_up"], dict(own["pass"])
        if any(map(loaders.is_stateful, self._train_loaders)):  # Lightning has put it where it was
            fetcher.fetched += done
        else:
            with self.moments.sources_now().read_again():
                self._read_past(fetcher, done)
        self._draws.restore(own["now"])
        steps.take_up(self._trainer, self._given["ranks"])

    def _read_past(self, fetcher: Fetcher, batches: int) -> None:
        has_an_iterator = any(isinstance(loaders.original_of(each), Iterator) for each in self._train_loaders)
        if not (self._set_up and has_an_iterator):  # a second start would drop the batch that was fetched ahead
            self._rewind(self._set_up or self._pass[0], "set-up" if self._set_up else "pass")
            for loader in self._train_loaders if self._set_up else ():
                loader.close() if isinstance(loader, loaders.RankLoader) else torch_internals.stop_workers(loader)
            with self._position.before_the_epochs_batches():
                iter(fetcher)
        if self._set_up:
            self._rewind(self._pass[0], "pass")
        for position in range(batches):
            if position and position in self._pass:
                self._draws.restore(self._pass[position])
            if next(fetcher, None) is None:
                break

    def _rewind(self, draws: DrawState, moment: str) -> None:
        self.moments.rewind_sources(moment)
        self._draws.restore(draws)

    def _take_batch(self, advance: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        """The shorter of several loaders starts over in mid-epoch, and shuffles anew."""
        done, several = self._position.batches_done, self._train_loaders
        if done and len(several) > 1 and any(done % size == 0 for size in map(loaders.length_of, several) if size):
            steps.break_off(self._trainer)
            self._pass[done] = self._draws.capture()
        advance(fetcher)

    def _validate(self, run: Callable[[], Any]) -> Any:
        with self.moments.around_the_sanity_check() if self._trainer.sanity_checking else nullcontext():
            outputs = run()
        if self._pass:
            self._note_break()
        return outputs

    def _note_break(self) -> None:
        """A stream or the user's sampler may draw as it goes, and so depend on what was drawn in between."""
        if any(map(sources.may_draw_in_mid_pass, self._train_loaders)):
            self._pass[self._position.batches_done] = self._draws.capture() | {"samplers": {}}
