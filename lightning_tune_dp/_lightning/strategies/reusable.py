"""A strategy as the user holds it: its arguments, its pickle, and the copy that each Trainer gets (see `binding`)."""

import sys
from typing import Any, Literal

from lightning.pytorch.strategies import DDPStrategy
from typing_extensions import override

from lightning_tune_dp._lightning.internals.construction import Construction, StrategyHooks
from lightning_tune_dp._lightning.step.loss_weight import LossWeight
from lightning_tune_dp._lightning.strategies import arguments, binding
from lightning_tune_dp._tune.trial import check_format

_STORED_FORMAT = 1


class Reusable(StrategyHooks, DDPStrategy):
    micro_batch_size: int | Literal["auto"] | None = None  # here too, since the Trainers of format 1 lack them
    loss_weight: LossWeight | None = None

    def __init__(
        self,
        *,
        split_batches: bool | None = None,
        micro_batch_size: int | Literal["auto"] | None = None,
        loss_weight: LossWeight | None = None,
        **ddp_arguments: Any,
    ) -> None:
        self._arguments = {"split_batches": split_batches, **ddp_arguments}
        arguments.check_ddp(self._arguments)
        ddp_arguments.pop("find_unused_parameters", None)  # they are always found
        super().__init__(**ddp_arguments)
        self.split_batches: Any = split_batches
        self.micro_batch_size, self.loss_weight = micro_batch_size, loss_weight
        self.cluster_environment = binding.RankEnvironment()
        self._bound_to: tuple[type, str] | None = None
        """In a Trainer's copy: the class of the user's instance, and the Trainer's package."""
        self._own_attributes = {*vars(self), "_own_attributes"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._arguments.items())})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "accelerator" and Construction.is_at(caller := sys._getframe(1)):
            self._bind(Construction(caller))
            return
        if name in arguments.OF_BOTH:
            arguments.check_ddp(given := self._arguments | {name: value})
            self._arguments = {key: each for key, each in given.items() if key != name or each is not None}
            vars(self)[name] = value
            vars(self)["split_batches"] = given.get("split_batches") is not False or self.micro_batch_size is not None
            return
        if name != "_bound_to" and "_own_attributes" in vars(self) and self._bound_to is None:
            vars(self)["_own_attributes"] = self._own_attributes - {name}  # so that each Trainer's copy gets it too
        super().__setattr__(name, value)

    def _bind(self, construction: Construction) -> None:
        layout = binding.choose_layout(construction)
        bound_to = (self._bound_to[0] if self._bound_to else type(self), construction.namespace.__name__)
        strategy = binding.blank(*bound_to)
        strategy.__setstate__(self._as_made())
        strategy._bound_to = bound_to
        strategy.cluster_environment.set_world_size(layout.world_size)
        construction.go_on_with(strategy, binding.devices_of(layout.nodes[0]), len(layout.nodes))

    def _as_made(self) -> dict[str, Any]:
        added = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
        return {"format": _STORED_FORMAT, "arguments": dict(self._arguments), "attributes": added}

    @override
    def __getstate__(self) -> dict[str, Any]:
        return self._as_made() if self._bound_to is None else super().__getstate__()

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_bound_to" in state:
            super().__setstate__(state)
        else:
            check_format(state["format"], _STORED_FORMAT, "This saved strategy")
            Reusable.__init__(self, **state["arguments"])
            vars(self).update(state["attributes"])
            self._own_attributes -= state["attributes"].keys()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._bound_to is None:
            return super().__reduce_ex__(protocol)
        return binding.blank, self._bound_to, self.__getstate__()
