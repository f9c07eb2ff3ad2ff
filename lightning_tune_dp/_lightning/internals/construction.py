"""How a Trainer takes on its strategy, and the private methods that it then calls on it."""

import importlib
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_tune_dp import _upstream
from lightning_tune_dp._lightning.internals.namespaces import namespace_of

BINDING_METHOD = "_lazy_init_strategy"


class Construction:
    """A Trainer's accelerator connector, at the moment when it gives the strategy its accelerator.

    A strategy is never handed the connector, so it is taken from the calling frame.
    """

    def __init__(self, frame: FrameType) -> None:
        assert frame.f_back is not None
        self._connector = frame.f_locals["self"]
        self.namespace = namespace_of(self._connector)
        self.devices: list[torch.device] = self._connector._parallel_devices
        self.num_nodes: int = self._connector._num_nodes_flag
        # The connector has by now overwritten its own record of what the user typed.
        self.typed = {name: frame.f_back.f_locals[name] for name in ("accelerator", "devices")}

    @staticmethod
    def is_at(frame: FrameType) -> bool:
        return frame.f_code.co_name == BINDING_METHOD

    def go_on_with(self, strategy: DDPStrategy, devices: list[torch.device], num_nodes: int) -> None:
        connector = self._connector
        if devices[0].type != self.devices[0].type:
            _upstream.assign(connector, "_accelerator_flag", "cpu")
            connector.accelerator = self.namespace.accelerators.CPUAccelerator()
            connector.precision_plugin = connector._check_and_init_precision()
        connector.strategy, connector._num_nodes_flag = strategy, num_nodes
        strategy.accelerator, strategy.parallel_devices = connector.accelerator, devices


def skip_the_search_for_a_cluster(frame: FrameType) -> None:
    """If `frame` is where a connector checks the name of its strategy. Ours bring their own cluster environment."""
    if frame.f_code.co_name == "_check_config_and_set_final_flags":
        connector = frame.f_locals["self"]
        environments = importlib.import_module(f"{namespace_of(connector).__name__}.plugins.environments")
        _upstream.assign(connector, "_cluster_environment_flag", environments.LightningEnvironment())


def note_device(module: torch.nn.Module, device: torch.device) -> None:
    """Set a LightningModule's `device`, and move nothing."""
    if isinstance(module, namespace_of(module).LightningModule):
        _upstream.assign(module, "_device", device)


class StrategyHooks:
    """The private methods that our strategies override, under public names."""

    _launcher: Any
    _layer_sync: Any
    _timeout: timedelta | None
    _ddp_kwargs: dict[str, Any]
    _ddp_comm_hook: Any
    _model_averager: Any

    def make_launcher(self) -> Any:
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()

    def wrap_model(self, model: torch.nn.Module) -> torch.nn.Module:
        """Lightning does this on a stream of its own, for which each gradient would wait, and torch would warn."""
        cards = self.determine_ddp_device_ids()  # type: ignore[attr-defined]
        return torch.nn.parallel.DistributedDataParallel(model, device_ids=cards, **self._ddp_kwargs)

    def _setup_model(self, model: torch.nn.Module) -> Any:
        return self.wrap_model(model)

    def _register_ddp_hooks(self) -> None:
        if isinstance(self.model, torch.nn.parallel.DistributedDataParallel):  # type: ignore[attr-defined]
            super()._register_ddp_hooks()  # type: ignore[misc]

    def apply_sync_batchnorm(self, model: torch.nn.Module) -> None:
        if self._layer_sync is not None:
            self._layer_sync.apply(model)

    @property
    def timeout(self) -> timedelta | None:
        return self._timeout

    @property
    def broadcasts_buffers(self) -> bool:
        return self._ddp_kwargs.get("broadcast_buffers") is not False

    @property
    def has_communication_hook(self) -> bool:
        return self._ddp_comm_hook is not None

    @property
    def lets_weights_differ(self) -> bool:
        """As post-local SGD does, on purpose."""
        return self._model_averager is not None


for _name in ("_configure_launcher", "_setup_model", "_register_ddp_hooks"):
    _upstream.require(DDPStrategy, _name)
