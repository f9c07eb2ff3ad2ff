"""Checks on the strategies' arguments. Left to torch, a wrong one would fail only once all ranks are running."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Integral
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_tune_dp._tune.request import check_timeout

OF_BOTH = ("split_batches", "micro_batch_size", "loss_weight")


def check_ddp(arguments: Mapping[str, Any]) -> None:
    _check_names("TuneDDPStrategy", arguments, {*OF_BOTH, *_names(DDPStrategy), *_names(DistributedDataParallel)})
    if not isinstance(split_batches := arguments.get("split_batches"), bool | None):
        raise TypeError(f"`split_batches` must be True or False, but got {split_batches!r}.")
    size = arguments.get("micro_batch_size")
    is_a_count = isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 1
    if not (size is None or is_a_count or (isinstance(size, str) and size == "auto")):
        raise ValueError(f'`micro_batch_size` must be a whole number, 1 or more, or "auto", but got {size!r}.')
    if size is not None and arguments.get("static_graph"):
        raise ValueError(
            "`static_graph` expects one backward pass in each step, so it cannot go with `micro_batch_size`."
        )
    if not ((weight := arguments.get("loss_weight")) is None or callable(weight)):
        raise TypeError(
            f"`loss_weight` must be a function of a batch, but got {weight!r}. Pass, for example, "
            '`loss_weight=lambda batch: (batch["labels"] != -100).sum()`.'
        )
    check_timeout(arguments.get("timeout"))
    if arguments.get("cluster_environment") is not None:
        raise ValueError("The ranks come from Ray, so there is no `cluster_environment` to choose. Leave it out.")


def check_fsdp(policy: Any, arguments: Mapping[str, Any]) -> None:
    own = {*OF_BOTH, "auto_wrap_policy", "process_group_backend", "timeout"}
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
