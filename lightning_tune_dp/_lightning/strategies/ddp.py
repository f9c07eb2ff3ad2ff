"""`TuneDDPStrategy`: what Lightning calls. The work is done by the parts of the `RankRun` that it holds in a call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import pytorch_lightning
import torch
from typing_extensions import override

from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.piece_size import PieceSize
from lightning_tune_dp._lightning.internals import folders
from lightning_tune_dp._lightning.internals.construction import BINDING_METHOD
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.step.own_data.step import OwnStep
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rank_run import RankRun
from lightning_tune_dp._lightning.step.training_step import TrainingStep
from lightning_tune_dp._lightning.strategies import binding
from lightning_tune_dp._lightning.strategies.launcher import Launcher
from lightning_tune_dp._lightning.strategies.reusable import Reusable
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.transport.group import DEFAULT_TIMEOUT, connect
from lightning_tune_dp._ranks.transport.hiding import group_in_sight
from lightning_tune_dp._tune import reporting
from lightning_tune_dp._upstream import Seam, moved, replaced


class TuneDDPStrategy(Reusable):
    """DDP whose ranks are the devices of a Tune trial, and whose results are those of one device.

    The calling process is rank 0, so the script runs once and afterwards holds the fitted model. Outside a trial the
    Trainer's `devices` and `num_nodes` count, on a local Ray that is started if none is running. One instance serves
    any number of Trainers, from `lightning.pytorch` or `pytorch_lightning`: each works on a copy, `trainer.strategy`.

    Args:
        split_batches: By default the ranks divide each batch of the loader among them, so that a batch size and a
            learning rate mean the same on any number of devices. With False each rank takes a whole batch, as in
            Lightning's DDP.
        micro_batch_size: Cut each batch into pieces of this many samples, which the ranks run in turn, so that dropout,
            BatchNorm and augmentation give one answer on any number of devices. With "auto" the pieces are as large as
            fit, and a step that runs out of memory is run again in smaller ones. Either implies `split_batches`.
        loss_weight: A function of a batch, as `collate_fn` has made it, that returns what its loss is divided by, such
            as its number of tokens. It is needed only if the autograd graph does not show that divisor. Where each
            rank has data of its own, it gives the weight of each rank's loss.
        ddp_arguments: Those of Lightning's `DDPStrategy`, such as `timeout` and `process_group_backend`.

    Example::

        import lightning.pytorch as pl
        from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
        from lightning_tune_dp import TuneDDPStrategy
        from torch.utils.data import DataLoader

        # In a trial, leave `accelerator` and `devices` out: `with_devices` sets them.
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy=TuneDDPStrategy())
        trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 64), batch_size=16))
        print(trainer.global_step)  # 4, as on one device: each rank takes 8 of a batch's 16 samples
    """

    __module__ = "lightning_tune_dp"  # saved models hold this name
    strategy_name = "tune_ddp"
    shards = False
    batches_in_a_step = 1
    """For a script that was written for so many devices, and runs on another number."""
    is_for_one_device = False
    """The script is, and so has not asked for a batch on each rank."""
    has_imposed_pieces = False
    _found_sizes: dict[str, int] = {}  # noqa: RUF012
    _run: RankRun | None = None
    _announced = False

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_run"}

    # A call

    @property
    def kind(self) -> str:
        name, size = "FSDP" if self.shards else "DDP", self.micro_batch_size
        if size is not None:
            return f"{name} in pieces " + ("as large as fit" if size == "auto" else f"of {size}")
        return name if (self._run.parts if self._run else self).split_batches else f"{name} with a batch for each rank"

    @override
    def make_launcher(self) -> Launcher:
        if self._bound_to is None:
            raise moved(f"the Trainer handing its strategy the accelerator in `{BINDING_METHOD}`")
        return Launcher()

    @override
    def set_world_ranks(self) -> None:
        binding.set_rank_zero_only(namespace_of(self).__name__, self.global_rank)

    @property
    @override
    def root_device(self) -> torch.device:
        return self._run.call.device if self._run else (self.parallel_devices or [torch.device("cpu")])[0]

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def rank_run(self) -> RankRun | None:
        """During a call."""
        return self._run

    @property
    def _shared(self) -> RankRun | None:
        """The current run, if there are other ranks in it."""
        return self._run if self._run and self._run.call.world_size > 1 else None

    @property
    def _dividing(self) -> RankRun | None:
        """The current run, if there are other ranks in it or pieces."""
        return self._run if self._run and self._run.parts.divides else None

    @property
    def _step(self) -> TrainingStep | OwnStep | None:
        return self._run.training.step if self._run else None

    @contextmanager
    def taking_part(self, trainer: Trainer, this_call: call.Call, *, may_grow: bool) -> Iterator[RankRun]:
        size, self._found_sizes = self.micro_batch_size, dict(self._found_sizes)
        piece_size = None if size is None else PieceSize(size, self._found_sizes, is_imposed=self.has_imposed_pieces)
        options = {"split_batches": self.split_batches, "sharded": self.shards, "may_grow": may_grow}
        run = RankRun(Parts(trainer, this_call, piece_size=piece_size, loss_weight=self.loss_weight, **options))
        self._run, self._announced, this_call.has_trainer = run, False, True
        own_devices, own_nodes = self.parallel_devices, self.num_nodes
        if this_call.rank or may_grow:
            self.parallel_devices = binding.devices_of(this_call.own.node)
        self.set_world_ranks()
        if this_call.world_size == 1:  # it may have been held back, and the Trainer counts by these
            self.parallel_devices, self.num_nodes = (self.parallel_devices or [])[:1], 1
        try:
            with run.attached():
                yield run
                self.finish_together()
        finally:
            self._run, this_call.has_trainer = None, False
            if may_grow or this_call.world_size == 1:
                self.parallel_devices, self.num_nodes = own_devices, own_nodes

    def impose_pieces(self) -> None:
        """For a trial that has run out of memory under `devices="auto"`."""
        if self.micro_batch_size is None and not self.shards:
            self.micro_batch_size, self.has_imposed_pieces = "auto", True

    def go_on_with_whole_batches(self) -> bool:
        """For a trial that was begun when that was the default. Returns whether the default decides here."""
        if is_default := self._arguments.get("split_batches") is None and self.micro_batch_size is None:
            assert self._run is not None
            self._run.parts.split_batches = False
        return is_default

    def join_in_mid_fit(self) -> None:
        """In the place of `setup`. The model is on its device, and has its optimizers."""
        self._announced = True
        if self._shared:
            connect(self.root_device, self.timeout or DEFAULT_TIMEOUT)
            self.apply_sync_batchnorm(self._shared.parts.trainer.lightning_module)
            self.configure_ddp()

    def finish_together(self) -> None:
        """The last collectives of a call that has succeeded."""
        if self._dividing:
            self._dividing.parts.boundary.meet()

    @override
    def setup_distributed(self) -> None:
        """The group is ready. Lightning's own would also reset the seed, which one device does not."""
        if self._run is None:
            raise moved("the Trainer running each call through its strategy's launcher")
        self._run.look_at_hooks()

    @override
    def setup(self, trainer: Trainer) -> None:
        if self._shared and (trainer.state.fn == "fit" or self.shards):
            connect(self.root_device, self.timeout or DEFAULT_TIMEOUT)
        with environment.changed(environment.read([environment.ORDER])):
            if self._shared and trainer.state.fn == "fit" and not self.shards:
                super().setup(trainer)
            else:  # DDP's own would send all weights, which the ranks have already
                namespace_of(self).strategies.Strategy.setup(self, trainer)
        if self._run:
            self._run.look_at_model()

    @override
    def wrap_model(self, model: torch.nn.Module) -> torch.nn.Module:
        if (run := self._shared) is None or run.parts.trainer.state.fn != "fit":
            return model
        return run.training.gradients.wrap(model, super().wrap_model)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        return self._run.loading.process(dataloader) if self._run else dataloader

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Only rank 0 reads, since other nodes may not share its disk."""
        checkpoint = super().load_checkpoint(*args, **kwargs) if self.is_global_zero else {}
        return self._run.call.channel.broadcast(checkpoint, "loading a checkpoint") if self._run else checkpoint

    @override
    def teardown(self) -> None:
        if self._run:
            self._run.training.gradients.unwrap()
        super().teardown()

    # Steps

    @override
    def on_train_start(self) -> None:
        if run := self._shared:
            run.parts.boundary.meet()
            if not self.is_global_zero:
                run.parts.loop.silence_learning_rate_bar()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._run is None:
            return
        samples = self._step.samples if self._step else size_of(batch) or 1
        self._run.call.meter.count(samples)
        if not self._announced:
            self._announced = True
            sizes = self._run.call.channel.gather(samples, "announcing a fit")
            each = " or ".join(map(str, sorted(set(sizes))))
            reporting.announce(self.kind, f"batch {each} for each rank, {sum(sizes)} for each step")

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Past DDP, which is told of the step only when its backward pass begins."""

        def run(*arguments: Any) -> Any:
            assert self.lightning_module is not None
            with self.precision_plugin.train_step_context():
                return self.lightning_module.training_step(*arguments, **kwargs)

        return self._step.training_step(run, *args) if self._step else run(*args)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        """A hook that looks at the gradients after each backward pass must find those of all ranks."""
        run = self._shared
        waits = run is not None and not run.parts.hooks.read_each_gradient
        with replaced(run.training.gradients, "accumulating", True) if run and waits else nullcontext():
            yield

    @override
    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        """The step prepares DDP."""

    @override
    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if (step := self._step) is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)

        def weighted(backward: Callable[..., None], loss: torch.Tensor, *rest: Any, **options: Any) -> None:
            step.backward(lambda part: backward(part, *rest, **options), loss)

        # Around the precision plugin's part, so that `on_after_backward` sees finished gradients.
        with Seam(self.precision_plugin, "backward").wrapped(weighted):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._step and self.lightning_module is not None and not self.lightning_module.automatic_optimization:
            closure = partial(self._step.pooled, closure)
        with group_in_sight():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Past DDP, which has no part in evaluation."""
        assert self.lightning_module is not None
        with self.precision_plugin.val_step_context():
            return self.lightning_module.validation_step(*args, **kwargs)

    # Collectives. Between calls there is one process, and they do nothing.

    @override
    def barrier(self, name: str | None = None, **kwargs: Any) -> None:
        if self._shared and name == folders.SAVING_BARRIER and not self.shards:
            self._shared.parts.collectives.wait_for_the_checkpoint()
        elif self._shared:
            self._shared.parts.collectives.exchange(None, "barrier")

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._shared and folders.asks_for_the_log_dir(sys._getframe(1)):
            return obj if self.is_global_zero else self._shared.parts.collectives.log_dir
        return self._shared.parts.collectives.broadcast(obj, src) if self._shared else obj

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._dividing and isinstance(tensor, torch.Tensor):
            return self._dividing.parts.collectives.reduce(tensor, group, reduce_op)
        return tensor

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._shared is None:
            return decision
        decisions = self._shared.parts.collectives.exchange(bool(decision), "reduce_boolean_decision").values()
        return min(decisions) if all else max(decisions)  # type: ignore[no-any-return]

    @override
    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return (
            self._run.parts.collectives.all_gather(tensor, group, sync_grads, super().all_gather)
            if self._run
            else tensor
        )


pytorch_lightning.strategies.DDPStrategy.register(TuneDDPStrategy)
