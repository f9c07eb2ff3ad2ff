"""Keeps the ranks' training steps together, and makes each the step that one device would have taken."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_tune_dp._lightning.data import streams
from lightning_tune_dp._lightning.data.training_loaders import Step
from lightning_tune_dp._lightning.internals.lightning_internals import Inside, Seam, replaced
from lightning_tune_dp._lightning.loops.collectives import Collectives
from lightning_tune_dp._lightning.loops.gradients import Gradients
from lightning_tune_dp._lightning.metrics import logged_values
from lightning_tune_dp._ranks.call import Call


class Training:
    def __init__(
        self, inside: Inside, call: Call, logged: logged_values.LoggedValues, collectives: Collectives
    ) -> None:
        self.weight = 1.0
        """This rank's part in the current step. See `dealing.Share`."""
        self.samples_in_epoch = 0
        self.gradients: Gradients | None = None
        self.needs_every_rank = False
        """Whether a rank without samples must still run the user's step, on a stand-in."""
        self._inside, self._trainer, self._call = inside, inside.trainer, call
        self._logged, self._collectives = logged, collectives
        self._last_batch: Any = ()
        self.has_loss = False
        self._pooled_loss: float | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        inside = self._inside
        with ExitStack() as stack:
            stack.callback(self.unwrap)
            for seam, wrapper in (
                (inside.epoch, self._run_epoch),
                (inside.training_batch, self._run_batch),
                (inside.automatic_step, self._run_automatic_step),
                (inside.manual_step, self._run_manual_step),
                (inside.time_to_validate, self._time_to_validate),
                (inside.validation_in_fit, self._validate),
                (inside.epoch_end, self._end_epoch),
            ):
                stack.enter_context(seam.wrapped(wrapper))
            yield

    def unwrap(self) -> None:
        if self.gradients is not None:
            self._trainer.strategy.model = self._trainer.lightning_module
            self.gradients.close()
            self.gradients = None

    def agree_on_stopping(self, wants_validation: bool = False) -> bool:
        """Any rank's wish is everyone's."""
        trainer = self._trainer
        own = (bool(trainer.should_stop), trainer.received_sigterm, bool(wants_validation))
        stop, sigterm, validate = map(any, zip(*self._logged.exchange_after_step(self.weight, own), strict=True))
        trainer.should_stop = stop
        if sigterm:
            self._inside.note_sigterm()
        return validate

    def _run_epoch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        self.samples_in_epoch = 0
        if self.gradients is not None and not self.gradients.covers_all:
            self.unwrap()
            self._trainer.strategy.configure_ddp()
        self.agree_on_stopping()
        run(fetcher)

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        with ExitStack() as stack:

            def open_steps(steps: Any) -> Any:
                batch = self._open(steps)
                if not self.weight:
                    stack.enter_context(self._logged.muted())
                    stack.enter_context(replaced(self._collectives, "standing_in", True))
                return batch

            is_ours = any(hasattr(loader, "dealt") for loader in self._inside.loaders_of(self._trainer.fit_loop))
            advance(_OpeningFetcher(fetcher, open_steps) if is_ours else fetcher)

    def _open(self, steps: Any) -> Any:
        """The batch for the user's step. With several loaders, `steps` is a collection."""
        weights = []

        def batch_of(step: Step) -> Any:
            weights.append(step.weight)
            return step.batch

        batch = batch_of(steps) if isinstance(steps, Step) else apply_to_collection(steps, Step, batch_of)
        self.weight = sum(weights) / len(weights)
        if batch is None:  # Lightning would skip the step, on this rank alone
            self.weight = 0.0
            return self._last_batch
        self._last_batch = batch
        return batch

    def count(self, batch: Any) -> int:
        samples = (streams.size_of(batch) or 1) if self.weight else 0
        self.samples_in_epoch += samples
        return samples

    def step(self, run: Callable[[], Any]) -> Any:
        """Around the user's `training_step`, as called through DDP."""
        module, uses = self._trainer.lightning_module, self._collectives.uses
        if self.weight or self.needs_every_rank or not module.automatic_optimization:
            output = run()
        else:
            with replaced(module, "training_step", lambda *args, **kwargs: None):
                output = run()
        has_extras = isinstance(output, Mapping) and len(output) > 1  # which `on_train_batch_end` will look for
        self.needs_every_rank |= has_extras or self._collectives.uses > uses
        self.has_loss = output is not None
        return self.no_loss() if output is None and module.automatic_optimization else output

    def no_loss(self) -> torch.Tensor:
        """In place of None, so that Lightning goes on to the backward pass, where the other ranks are."""
        self.has_loss = False
        return torch.zeros((), device=self._call.device, requires_grad=True)

    def backward(self, run: Callable[[torch.Tensor], None], loss: torch.Tensor, unscaled: torch.Tensor) -> None:
        """`unscaled` is the loss before mixed precision had a hand in it."""
        if self.gradients is not None:
            self.gradients.start_backward()
        run(loss if self.weight == 1 else loss * self.weight)
        unused = [] if self.gradients is None else self.gradients.finish_backward()
        own = (unscaled.item() if unscaled.numel() == 1 else 0.0, self.weight * self.has_loss)
        everyone = self._logged.exchange_after_step(self.weight, (own, unused))
        parts = [part for part, _ in everyone]
        self._pooled_loss = logged_values.pool(parts, "mean") if any(weight for _, weight in parts) else None
        if unused and self.gradients is not None:
            self.gradients.drop_unused([theirs for _, theirs in everyone])

    def closure_for(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer that looks at the loss, such as LBFGS, must see the same one on every rank."""

        def pooled() -> Any:
            loss = closure()
            if self._trainer.lightning_module.automatic_optimization:
                return self._pooled_like(loss)
            if self.gradients is not None:
                parameters = (value for group in optimizer.param_groups for value in group["params"])
                self.gradients.average_bypassed(parameters, self.weight)
            return self._pooled_like(loss) if isinstance(loss, torch.Tensor) and self._pooled_loss is not None else loss

        return pooled

    def _pooled_like(self, loss: torch.Tensor | None) -> torch.Tensor | None:
        return None if loss is None or self._pooled_loss is None else torch.full_like(loss, self._pooled_loss)

    def _run_automatic_step(self, run: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        outputs = run(*args)
        loss = self._pooled_like(outputs.get("loss"))
        return {} if loss is None else outputs | {"loss": loss}

    def _run_manual_step(self, run: Callable[..., Any], *args: Any) -> Any:
        self.has_loss, self._pooled_loss = True, None
        outputs = run(*args)
        self._logged.exchange_after_step(self.weight, None)
        return outputs

    def _time_to_validate(self, decide: Callable[[Any], bool], fetcher: Any) -> bool:
        return self.agree_on_stopping(decide(fetcher))

    def _validate(self, run: Callable[[], Any]) -> Any:
        outputs = run()
        self._trainer.should_stop = any(self._call.channel.gather(bool(self._trainer.should_stop)))
        return outputs

    def _end_epoch(self, end: Callable[[], None]) -> None:
        def pooled_after(hook: Callable[[], None]) -> None:
            hook()
            self._logged.pool_epoch(self.samples_in_epoch)  # EarlyStopping and ModelCheckpoint come next

        self._logged.pool_epoch(self.samples_in_epoch)
        with Seam(self._trainer.lightning_module, "on_train_epoch_end").wrapped(pooled_after):
            end()
        self.agree_on_stopping()


class _OpeningFetcher:
    """The weight travels with its batch, since Lightning may fetch one batch ahead."""

    def __init__(self, fetcher: Any, open_steps: Callable[[Any], Any]) -> None:
        self._fetcher, self._open_steps = fetcher, open_steps

    def __next__(self) -> tuple[Any, int, int]:
        steps, batch_idx, dataloader_idx = next(self._fetcher)
        return self._open_steps(steps), batch_idx, dataloader_idx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)
