"""`TuneFSDPStrategy`."""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_tune_dp._lightning.effects import hooks
from lightning_tune_dp._lightning.effects.hooks import STEPS
from lightning_tune_dp._lightning.effects.user_code import is_frameworks
from lightning_tune_dp._lightning.internals.evaluation import in_hook
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.step.loss_weight import LossWeight
from lightning_tune_dp._lightning.step.rank_run import RankRun
from lightning_tune_dp._lightning.strategies import arguments, partial_results, sharding
from lightning_tune_dp._lightning.strategies.ddp import TuneDDPStrategy
from lightning_tune_dp._lightning.strategies.sharded_writes import Writes
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.transport import group
from lightning_tune_dp._ranks.transport.shards import sharded_like
from lightning_tune_dp._upstream import replaced

_FORWARD, _SPARE = "a sharded forward pass", "its arguments"


class TuneFSDPStrategy(TuneDDPStrategy):
    """`TuneDDPStrategy`, with parameters, gradients and optimizer state sharded over the ranks by `fully_shard`.

    After `fit`, `validate`, `test` or `predict`, your model is whole again and on the CPU. Checkpoints load on one
    device.

    Args:
        split_batches: As in `TuneDDPStrategy`.
        micro_batch_size: As in `TuneDDPStrategy`, but on several devices "auto" cannot run a step again.
        loss_weight: As in `TuneDDPStrategy`.
        auto_wrap_policy: Which submodules become units, of which only one at a time is whole on a device: a set of
            classes, a function of the module, or a policy of `torch.distributed.fsdp.wrap`. By default torch's own
            layers and the members of containers, once they hold a sixteenth of the parameters or ten million.
        process_group_backend: As in `DDPStrategy`.
        timeout: As in `DDPStrategy`.
        fully_shard_arguments: Passed to `fully_shard`, such as `mp_policy` and `reshard_after_forward`.

    Example::

        import lightning.pytorch as pl
        from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
        from lightning_tune_dp import TuneFSDPStrategy
        from torch import nn
        from torch.utils.data import DataLoader

        model = BoringModel()
        strategy = TuneFSDPStrategy(auto_wrap_policy={nn.Linear})  # each Linear layer is a unit
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy=strategy)
        trainer.fit(model, DataLoader(RandomDataset(32, 64), batch_size=16))
        print(model.layer.weight.shape)  # the whole weight, of which each rank held half during the fit
    """

    __module__ = "lightning_tune_dp"  # saved models hold this name
    strategy_name = "tune_fsdp"
    shards = True
    _writes: Any = None
    """During a call on several ranks."""

    def __init__(
        self,
        *,
        split_batches: bool | None = None,
        micro_batch_size: int | Literal["auto"] | None = None,
        loss_weight: LossWeight | None = None,
        auto_wrap_policy: sharding.Policy = None,
        process_group_backend: str | None = None,
        timeout: timedelta = group.DEFAULT_TIMEOUT,
        **fully_shard_arguments: Any,
    ) -> None:
        arguments.check_fsdp(auto_wrap_policy, fully_shard_arguments)
        super().__init__(
            split_batches=split_batches,
            micro_batch_size=micro_batch_size,
            loss_weight=loss_weight,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self.auto_wrap_policy = auto_wrap_policy
        self.fully_shard_arguments = fully_shard_arguments

    @contextmanager
    @override
    def taking_part(self, trainer: Trainer, this_call: call.Call, *, may_grow: bool) -> Iterator[RankRun]:
        module = trainer.lightning_module
        with ExitStack() as stack:
            stack.callback(gc.collect)  # FSDP's cycles hold the shards, and the group's ports and threads
            # Once a rank has left, its shard is lost. Weights on the meta device make any later use fail plainly.
            stack.callback(self._unshard, lambda value: None)
            stack.enter_context(replaced(this_call.channel, "while_sitting_out", self._stand_in))
            for name in STEPS:  # `register_fsdp_forward_method` overwrites them
                stack.enter_context(replaced(module, name, getattr(module, name)))
            yield stack.enter_context(super().taking_part(trainer, this_call, may_grow=may_grow))

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """`configure_model` builds on the CPU, or on the meta device if it says so, and never on a card."""
        with self.precision_plugin.tensor_init_context():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        if self._shared and trainer.state.fn == "fit":
            self.apply_sync_batchnorm(trainer.lightning_module)
        if self._offloads and trainer.precision == "16-mixed":
            raise ValueError(
                'With `CPUOffloadPolicy`, the loss scaler of `precision="16-mixed"` would read its scale before that '
                'has reached the CPU. Pass `precision="bf16-mixed"`.'
            )
        super().setup(trainer)
        if run := self._shared:
            run.changes.enter_context(replaced(self, "_writes", Writes(run.parts)))
            partial_results.attach(run.parts, self._writes, run.changes)
        for optimizer in self.optimizers if self._offloads else ():  # Lightning has moved their state to the card
            for parameter, state in optimizer.state.items():
                state.update(move_data_to_device(dict(state), parameter.device))

    @override
    def backward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        has_hooks = self._shared is not None and self._shared.training.gradients.has_hooks()
        with partial_results.RefusingInBackward() if has_hooks else nullcontext():
            return super().backward(*args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """torch's own optimizers know of shards. Another may read a norm."""
        if self._writes and not self.lightning_module.automatic_optimization:  # type: ignore[union-attr]
            self._writes.settle_gradients()
        if (run := self._shared) is None or is_frameworks(type(optimizer)):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def outside() -> Any:
            stack.close()
            loss = closure()
            stack.enter_context(partial_results.completed(run.call.channel, self._writes, knows_of_shards=True))
            return loss

        with ExitStack() as stack:
            return super().optimizer_step(optimizer, outside, model, **kwargs)

    @property
    def _offloads(self) -> bool:
        return isinstance(self.fully_shard_arguments.get("offload_policy"), CPUOffloadPolicy)

    @override
    def model_to_device(self) -> None:
        """Not yet: the whole model would not fit."""

    @override
    def wrap_model(self, model: torch.nn.Module) -> torch.nn.Module:
        if (run := self._shared) is None:
            sharding.materialize(model)
            return model.to(self.root_device)
        if self.root_device.type == "cpu" and not sharding.WORKS_ON_THE_CPU:
            raise RuntimeError(
                f"torch {torch.__version__} can shard a model over GPUs only. For CPU ranks, upgrade torch or use "
                "`TuneDDPStrategy`."
            )
        if run.call.builds_its_own_model:
            for tensor in (*model.parameters(), *model.buffers()):
                if not (tensor.is_meta or isinstance(tensor, DTensor)):
                    dist.broadcast(tensor.detach(), src=0)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        sharding.shard(model, self.auto_wrap_policy, {"mesh": mesh, **self.fully_shard_arguments})
        for name in STEPS:
            register_fsdp_forward_method(model, name)
        if self._offloads:
            sharding.move_all_but_shards(model, self.root_device)
            return model
        return model.to(self.root_device)

    @override
    def finish_together(self) -> None:
        self._unshard(partial(sharding.whole, keep=self._keeps_whole))
        super().finish_together()

    @override
    def teardown(self) -> None:
        if self._run:
            self._unshard(partial(sharding.whole, keep=self._keeps_whole))
        module = self.lightning_module
        if module is None or not any(value.is_meta for value in module.parameters()):
            super().teardown()

    @property
    def _keeps_whole(self) -> bool:
        """The last hooks come after the shards have been put together."""
        if self.is_global_zero or self._run is None:
            return self.is_global_zero
        parts = self._run.parts
        owners = [owner for owner, *_ in hooks.of(parts.trainer, ("on_fit_end", "teardown"))]
        datamodule = getattr(parts.trainer, "datamodule", None)
        return parts.call.builds_its_own_model or any(each is not datamodule for each in owners)

    def _unshard(self, gather: Any) -> None:
        module = self.lightning_module
        if module is not None and any(isinstance(part, FSDPModule) for part in module.modules()):
            sharding.unshard(module, self.optimizers, gather)

    # Every rank takes part in every forward and backward pass

    def _evaluate(self, name: str, *args: Any) -> Any:
        if run := self._shared:
            present = run.call.channel.gather_present(None, _FORWARD)
            if len(present) < self.world_size:
                run.call.channel.gather_present((name, args) if self.global_rank == min(present) else None, _SPARE)
        return self._step_and_reshard(name, *args)

    def _step_and_reshard(self, name: str, *args: Any) -> Any:
        """With no backward pass, the weights of no unit would stay whole copies, and hooks would write to those."""
        output = getattr(super(), name)(*args)
        if self.lightning_module is not None and (name != "training_step" or output is None):
            sharding.reshard(self.lightning_module)
        return output

    def _stand_in(self, collective: str) -> None:
        """This rank has no batch left, but the others need its shards."""
        if collective == _FORWARD and (run := self._shared):
            offers: dict[int, Any] = run.call.channel.gather_present(None, _SPARE)
            name, args = next(offer for offer in offers.values() if offer)
            with run.evaluation.standing_in(), in_hook(run.parts.trainer, name):
                self._step_and_reshard(name, *args)

    @override
    def training_step(self, *args: Any) -> Any:
        return self._step_and_reshard("training_step", *args)

    @override
    def validation_step(self, *args: Any) -> Any:
        return self._evaluate("validation_step", *args)

    @override
    def test_step(self, *args: Any) -> Any:
        return self._evaluate("test_step", *args)

    @override
    def predict_step(self, *args: Any) -> Any:
        return self._evaluate("predict_step", *args)

    # Checkpoints hold whole tensors

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        for name, value in state.items():
            state[name] = sharding.whole(value, keep=self.is_global_zero)
            if state[name] is None and value is not None:  # `on_save_checkpoint` may convert it
                state[name] = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return state

    @override
    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        saved: dict[str, Any] = super().optimizer_state(optimizer)
        gather = partial(sharding.whole, keep=self.is_global_zero)
        states = {
            index: {name: gather(value) for name, value in state.items()} for index, state in saved["state"].items()
        }
        return saved | {"state": states}

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        sharding.materialize(module)
        targets = module.state_dict()
        state = copy.copy(checkpoint["state_dict"])
        state.update({name: sharded_like(state[name], targets[name]) for name in state if name in targets})
        module.load_state_dict(state, strict=strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            parameters = [value for entry in optimizer.param_groups for value in entry["params"]]
            states = {
                index: {name: sharded_like(value, parameters[index]) for name, value in state.items()}
                for index, state in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": states})
