"""Give whoever asks for NCCL a gloo group, and hold each call on it to NCCL's rules."""

import inspect
import re
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import cards, journal, memory
from .nccl import NcclRules
from .operations import during_backward

Group = dist.ProcessGroup
_rules = weakref.WeakKeyDictionary()
_build_group = c10d._new_process_group_helper
_gloo_barrier, _gloo_allreduce, _gloo_device_types = Group.barrier, Group.allreduce, Group._device_types


def _new_group(*args, **kwargs):
    request = inspect.signature(_build_group).bind(*args, **kwargs).arguments
    backend, device_id = request["backend"], request.get("device_id")
    config = c10d.BackendConfig(backend)
    if config.get_device_backend_map().get("cuda") != "nccl":
        return _build_group(**request)
    if not cards.visible():
        journal.fail(ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"))

    # torch must not learn of the binding, or it would make subgroups by splitting a communicator that is not there.
    world = _rules.get(dist.group.WORLD) if dist.is_initialized() else None
    bound_card = cards.get(device_id.index) if device_id else world and world.bound_card
    request.update(backend="gloo", backend_options=None, device_id=None)
    group, store = _build_group(**request)
    if isinstance(group, Group):  # ranks that are left out get a placeholder
        c10d._world.pg_map[group] = backend, store  # what get_backend() and get_backend_config() read
        c10d._world.pg_backend_config[group] = str(config)
        _rules[group] = NcclRules(group, store, list(config.get_device_backend_map()), bound_card)
        if bound_card:
            _rules[group].join(bound_card)
    return group, store


def _device_types(group):
    """Object collectives choose between host and card from this."""
    if rules := _rules.get(group):
        return [torch.device(name) for name in rules.device_types]
    return _gloo_device_types.__get__(group)


def _barrier(group, opts=None, **kwargs):
    if opts is None:
        return _gloo_barrier(group, **kwargs)
    if opts.device.type == "cuda":
        rules = _rules.get(group)
        # A barrier reduces a dummy tensor, which needs a context.
        ((rules and rules.bound_card) or cards.get(opts.device.index)).open("barrier")
        if rules:
            rules.join(rules.barrier_card(opts.device_ids))
        opts.device = torch.device("cpu")
        opts.device_ids = []
    return _gloo_barrier(group, opts)


def _allreduce(group, tensors, *args, **kwargs):
    """Gloo refuses to average integers. NCCL does it and truncates, and Lightning's sync_dist relies on that."""
    opts = args[0] if args else kwargs.get("opts")
    averages = group in _rules and isinstance(opts, dist.AllreduceOptions) and opts.reduceOp == dist.ReduceOp.AVG
    whole = [t for t in memory.tensors_in(tensors) if averages and memory.card_of(t) and not t.is_floating_point()]
    if whole:
        opts.reduceOp = dist.ReduceOp.SUM
    work = _gloo_allreduce(group, tensors, *args, **kwargs)
    for tensor in whole:
        work.wait()
        tensor.div_(group.size(), rounding_mode="trunc")
    return work


def _police(owner, name, meets_everyone=True):
    original = getattr(owner, name)

    def policed(*args, **kwargs):
        arguments = (*args, *kwargs.values())
        for group in arguments:
            if isinstance(group, Group) and group in _rules and not during_backward():
                _rules[group].admit(set(map(memory.card_of, memory.tensors_in(arguments))), meets_everyone)
        return original(*args, **kwargs)

    setattr(owner, name, policed)


def patch():
    vars(c10d).update(
        _NCCL_AVAILABLE=True,
        _new_process_group_helper=_new_group,
        default_pg_nccl_timeout=timedelta(minutes=10),
        ProcessGroupNCCL=NcclRules,  # torch only needs some class that no backend is an instance of
    )
    Group.barrier, Group.allreduce, Group._device_types = _barrier, _allreduce, property(_device_types)
    for name in filter(re.compile("_?(all|broadcast|gather|reduce|scatter)").match, dir(Group)):
        _police(Group, name)
    for name in ("send", "recv", "recv_anysource"):
        _police(Group, name, meets_everyone=False)
    # DDP talks to the group from C++, so catch it on the way in.
    _police(dist, "_verify_params_across_processes")
    _police(dist, "_broadcast_coalesced")
    _police(dist.Reducer, "__init__")
