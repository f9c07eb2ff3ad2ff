"""The arguments of `with_devices`, checked."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

Config = dict[str, Any]
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = timedelta(milliseconds=1), timedelta(days=36_500)
"""torch rounds down to milliseconds. Its deadlines are nanoseconds in 64 bits, and overflow after some 200 years."""


@dataclass(frozen=True)
class Request:
    devices: int | str | Callable[[Config], int]
    accelerator: str = "auto"
    num_nodes: int = 1
    cpus_per_device: float = 1
    accelerator_type: str | None = None
    gpu_fraction: float = 1.0
    gpu_memory_gb: float | None = None
    max_devices: int | None = None

    def __post_init__(self) -> None:
        if not (callable(self.devices) or self.is_automatic):
            check_count("devices", self.devices)
        check_count("num_nodes", self.num_nodes)
        _check_amount("cpus_per_device", self.cpus_per_device, "above 0", "1")
        _check_amount("gpu_fraction", self.gpu_fraction, "above 0 and at most 1", "0.25", most=1)
        if self.gpu_memory_gb is not None:
            _check_amount("gpu_memory_gb", self.gpu_memory_gb, "above 0", "10")
        if self.accelerator not in ("auto", "gpu", "cpu"):
            raise ValueError(
                f'`accelerator` must be "auto", "gpu" or "cpu", but got `accelerator={self.accelerator!r}`. Pass '
                '`accelerator="auto"` for GPUs where the cluster has any, and CPU ranks otherwise.'
            )
        if not (self.accelerator_type is None or (isinstance(self.accelerator_type, str) and self.accelerator_type)):
            raise ValueError(
                f"`accelerator_type` must be Ray's name for a kind of card, but got {self.accelerator_type!r}. Pass, "
                'for example, `accelerator_type="A100"`.'
            )
        if self.accelerator == "cpu" and (self.gpu_fraction < 1 or self.gpu_memory_gb or self.accelerator_type):
            raise ValueError(
                '`gpu_fraction`, `gpu_memory_gb` and `accelerator_type` are about GPUs, but got `accelerator="cpu"`. '
                'Leave them out, or pass `accelerator="gpu"`.'
            )
        if self.is_automatic and (self.gpu_fraction < 1 or self.num_nodes > 1):
            given = f"gpu_fraction={self.gpu_fraction:g}" if self.gpu_fraction < 1 else f"num_nodes={self.num_nodes}"
            raise ValueError(
                f"With `devices=auto` the search chooses how much of one node a trial gets, but got `{given}`. Leave "
                "that out, or pass a number such as `devices=1`."
            )
        if self.leases_cards and self.num_nodes > 1:
            raise ValueError(
                "`gpu_fraction` and `gpu_memory_gb` choose among the cards of one node, but got "
                f"`num_nodes={self.num_nodes}`. Pass `num_nodes=1`; the trials still spread over all nodes."
            )

        if self.max_devices is not None:
            self._check_growth(self.max_devices)

    def _check_growth(self, most: int) -> None:
        check_count("max_devices", most)
        if isinstance(self.devices, Integral) and most < int(self.devices):
            raise ValueError(
                f"A trial starts on `devices={self.devices}` and may grow from there, but got `max_devices={most}`. "
                f"Pass {self.devices} or more."
            )
        if self.leases_cards:
            raise ValueError(
                "`max_devices` borrows whole cards from Ray, so it cannot go with `gpu_fraction` or `gpu_memory_gb`. "
                "Leave out one or the other."
            )
        if self.num_nodes > 1:
            raise ValueError(
                f"With `max_devices` a trial grows on its one node, but got `num_nodes={self.num_nodes}`. Leave out "
                "one or the other."
            )

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.devices, str) and self.devices.strip().lower() == "auto"

    @property
    def leases_cards(self) -> bool:
        """Ray can neither spread shares over cards nor see other people's memory, so then we choose the cards."""
        return not self.is_automatic and (self.gpu_fraction < 1 or self.gpu_memory_gb is not None)

    def wants_gpus(self, nodes: Iterable[Mapping[str, float]]) -> bool:
        if self.accelerator == "auto":
            return self.accelerator_type is not None or any(node.get("GPU") for node in nodes)
        return self.accelerator == "gpu"

    def devices_for(self, config: Config) -> int:
        if not callable(self.devices):
            return 1 if self.is_automatic else int(self.devices)
        devices = self.devices(config)
        check_count("devices", devices, source=" from the function of the config")
        return int(devices)


def check_count(name: str, value: object, source: str = "") -> None:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
        return
    advice = f"Pass, for example, `{name}=2`."
    if name == "devices" and isinstance(value, float) and not value.is_integer():
        advice += " For part of each card, add `gpu_fraction=0.5` to `with_devices`."
    raise ValueError(f"`{name}` must be a whole number, 1 or more, but got `{name}={value!r}`{source}. {advice}")


def check_timeout(timeout: object) -> None:
    """None stands for the default."""
    advice = "Pass, for example, `timeout=timedelta(seconds=60)`."
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"`timeout` must be a timedelta, but got {timeout!r}. {advice}")
    if timeout is not None and not SHORTEST_TIMEOUT <= timeout <= LONGEST_TIMEOUT:
        raise ValueError(
            f"`timeout` must be from a millisecond to 100 years, but got {timeout.total_seconds():g} s. {advice}"
        )


def _check_amount(name: str, value: object, rule: str, example: str, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= most or value == math.inf:
        raise ValueError(
            f"`{name}` must be a number {rule}, but got `{name}={value!r}`. Pass, for example, `{name}={example}`."
        )
