"""The native functions that a CUDA build would add. torch's Python layer, and so its lazy start-up, stays real."""

import re
import types
from importlib import resources

import torch

from . import cards, journal, threads

NATIVE = {}


def native(*names):
    def register(function):
        NATIVE.update(dict.fromkeys(names, function))
        return function

    return register


@native("_cuda_getDeviceCount")
def _count():
    threads.enrol()
    return len(cards.visible())


@native("_cuda_init")
def _start():
    count = _count()
    if count == 0:
        journal.fail(RuntimeError("No CUDA GPUs are available"))
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(count))


@native("_cuda_getDevice", "_accelerator_getDeviceIndex")
def _selected():
    return cards.get().ordinal


@native("_cuda_setDevice", "_accelerator_setDeviceIndex")
def _select(ordinal):
    threads.enrol()
    cards.selection.ordinal = cards.get(ordinal).open("set_device").ordinal


@native("_cuda_maybeExchangeDevice", "_accelerator_maybeExchangeDevice")
def _swap_lazily(ordinal):
    """Leaving `with torch.cuda.device(...)` must not open a context on the card that it returns to."""
    if ordinal < 0:
        return -1
    before, cards.selection.ordinal = _selected(), cards.get(ordinal).ordinal
    return before


@native("_cuda_exchangeDevice", "_accelerator_exchangeDevice")
def _swap(ordinal):
    before = _swap_lazily(ordinal)
    if before not in (-1, ordinal):
        _select(ordinal)
    return before


@native("_cuda_synchronize", "_accelerator_synchronizeDevice")
def _synchronize(ordinal=None):
    cards.get(ordinal).open("synchronize")


@native("_accelerator_getMemoryInfo")
def _free_and_total(ordinal):
    return cards.get(ordinal).open("mem_get_info").free, cards.CAPACITY


@native("_cuda_memoryStats", "_accelerator_getDeviceStats")
def _statistics(ordinal):
    card = cards.get(ordinal)
    kinds = ("allocated", "reserved", "active")  # all equal, as nothing is cached
    sizes = {f"{kind}_bytes": {"all": {"current": card.used, "peak": card.peak}} for kind in kinds}
    return sizes | {"num_ooms": card.failures}


@native("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
def _forget_peak(ordinal):
    card = cards.get(ordinal)
    card.peak = card.used


@native("_cuda_setMemoryFraction")
def _limit(fraction, ordinal):
    card = cards.get(ordinal).open("memory_fraction")
    card.fraction = fraction
    card.note("memory_fraction", str(fraction))


@native("_cuda_emptyCache", "_accelerator_emptyCache", "_cuda_ipc_collect", "_cuda_clearCublasWorkspaces")
def _no_cache_to_drop():
    pass


@native("_get_accelerator", "_accelerator_getAccelerator")
def _accelerator(check=False):
    return torch.device("cuda")


NATIVE.update(
    _accelerator_isAllocatorInitialized=torch.cuda.is_initialized,
    _cuda_getArchFlags=lambda: "sm_90",
    _cuda_getMemoryFraction=lambda ordinal: cards.get(ordinal).fraction,
    _cuda_hasPrimaryContext=lambda ordinal: any(card.ordinal == ordinal for card in cards.with_context()),
    _cuda_isInBadFork=cards.inherited_by_fork,
    _nccl_version=lambda: (2 << 32) + (28 << 16),  # major, minor and patch, packed
    _nccl_version_suffix=bytes,
)


def _describe(ordinal):
    uuid = torch.cuda._raw_device_uuid_nvml()[cards.get(ordinal).physical]
    facts = {"name": "NVIDIA FAKE100", "major": 9, "minor": 0, "multi_processor_count": 132}
    return types.SimpleNamespace(**facts, total_memory=cards.CAPACITY, uuid=uuid[len("GPU-") :])


def _missing(name):
    return lambda *args, **kwargs: journal.fail(NotImplementedError(f"the fake GPUs have no stand-in for {name}"))


def patch():
    # The type stubs list a CUDA build's functions even in a CPU wheel. Those we lack should fail by name.
    stubs = resources.files("torch").joinpath("_C/__init__.pyi").read_text()
    expected = re.findall(r"(?m)^def (_(?:accelerator|cuda|nccl)_\w+|_scatter|_gather|_broadcast\w*)\(", stubs)
    for name in {*expected, *NATIVE}:
        setattr(torch._C, name, NATIVE.get(name) or _missing(f"torch._C.{name}"))
    torch._C._has_cuda = True
    torch.version.cuda = "12.9"

    # torch.cuda chose its CPU fallbacks for these before we got here.
    vars(torch.cuda).update(
        _cudart=types.SimpleNamespace(cudaMemGetInfo=_free_and_total),
        _exchange_device=_swap,
        _maybe_exchange_device=_swap_lazily,
        _get_device_properties=_describe,
        _is_in_bad_fork=cards.inherited_by_fork,
        list_gpu_processes=_missing("torch.cuda.list_gpu_processes"),
        memory_summary=_missing("torch.cuda.memory_summary"),
    )
    torch.cuda.CUDAGraph.__new__ = _missing("torch.cuda.CUDAGraph")
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # keeps RNNs from packing their weights for cuDNN
