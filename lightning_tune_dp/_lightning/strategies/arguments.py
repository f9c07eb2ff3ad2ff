"""Checks on the strategies' arguments. Left to torch, a wrong one would fail only once all ranks are running."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def check_ddp(split_batches: object, arguments: Mapping[str, Any]) -> None:
    if not isinstance(split_batches, bool):
        raise TypeError(f"`split_batches` must be True or False, but got {split_batches!r}.")
    _check_names(
        "TuneDDPStrategy", arguments, {"split_batches", *_names(DDPStrategy), *_names(DistributedDataParallel)}
    )
    if not isinstance(timeout := arguments.get("timeout"), timedelta | None):
        raise TypeError(f"`timeout` must be a timedelta, but got {timeout!r}. Pass `timeout=timedelta(seconds=60)`.")
    if arguments.get("cluster_environment") is not None:
        raise ValueError("The ranks come from Ray, so there is no `cluster_environment` to choose. Leave it out.")


def check_fsdp(policy: Any, arguments: Mapping[str, Any]) -> None:
    own = {"split_batches", "auto_wrap_policy", "process_group_backend", "timeout"}
    _check_names("TuneFSDPStrategy", arguments, own | _names(fully_shard))
    is_classes = isinstance(policy, set | frozenset | list | tuple) and all(isinstance(each, type) for each in policy)
    if not (policy is None or is_classes or (callable(policy) and not isinstance(policy, type))):
        raise TypeError(
            f"`auto_wrap_policy` must be a set of classes or a function of the module, but got {policy!r}. Pass, for "
            "example, `auto_wrap_policy={nn.TransformerEncoderLayer}`."
        )


@cache
def _names(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters) - {"module", "mesh", "device_ids", "kwargs"}


def _check_names(strategy: str, arguments: Mapping[str, Any], known: set[str]) -> None:
    for name in sorted(set(arguments) - known):
        guess = "".join(f" Did you mean `{close}`?" for close in difflib.get_close_matches(name, known, n=1))
        raise TypeError(f"{strategy} got `{name}`, but its arguments are {', '.join(sorted(known))}.{guess}")
