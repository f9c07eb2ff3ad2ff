"""What an out-of-memory error tells the user."""

from contextlib import suppress

import torch

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.process.cards import GB

_SIGNS = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "Failed to CUDA calloc", "can't allocate memory")
"""Of the CUDA runtime, of cuBLAS, cuDNN and NCCL, and of the CPU's allocator, which all raise a RuntimeError."""
_SIGNS_ON_A_FULL_CARD = ("unable to find an engine", "find a valid cuDNN algorithm", "CUDNN_STATUS_NOT_SUPPORTED")
"""cuDNN says these when it has no room to work in, and also of an input that it cannot handle."""
_ROOM_ON_A_FULL_CARD = 0.1
_ADVICE_FOR_NCCL = (
    "NCCL itself ran out of memory. It allocates outside torch's cache and cannot be used after a failure, so no "
    "step can be run again. Keep a part of the card free for it, as with "
    "`torch.cuda.set_per_process_memory_fraction(0.9)` in `setup`. If other processes fill the card, pass "
    "`gpu_memory_gb`."
)


def ran_out(error: BaseException) -> bool:
    """Whether a try with fewer samples could go better."""
    return _is_about_memory(error) and not is_of_nccl(error)


def is_of_nccl(error: BaseException) -> bool:
    """Its communicator is lost then, so nothing may be tried again. A future passes it on as a plain RuntimeError."""
    return isinstance(error, RuntimeError) and "NCCL error" in str(error)


def _is_about_memory(error: BaseException) -> bool:
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _SIGNS):
        return True
    return any(sign in text for sign in _SIGNS_ON_A_FULL_CARD) and _card_is_full()


def _card_is_full() -> bool:
    """A real fault that passes for a shortage comes again on the emptier card, and is then raised."""
    with suppress(RuntimeError):
        if torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            cap = total * torch.cuda.get_per_process_memory_fraction()
            return min(free, cap - torch.cuda.memory_reserved()) < _ROOM_ON_A_FULL_CARD * cap
    return False


def explain(error: BaseException, call: Call, advice: str = "", when: str = "") -> None:
    """Say who holds the memory, and what would help. Only the rank that ran out can, and before it cleans up."""
    if not _is_about_memory(error) or "Out of memory on" in str(error):
        return
    advice = _ADVICE_FOR_NCCL if is_of_nccl(error) else advice
    batch = call.meter.batch_size
    when = when or (f"with a batch of {batch} on each rank" if batch else "before the first training batch")
    errors.append(error, f"Out of memory on {call.process}, {when}.{_holders(call.device)} {advice}".strip())


def _holders(device: torch.device) -> str:
    if device.type == "cuda":
        with suppress(RuntimeError):
            free, total = (size / GB for size in torch.cuda.mem_get_info(device))
            held = torch.cuda.memory_reserved(device) / GB
            text = f" Of the card's {total:.2f} GB this trial holds {held:.2f} GB, and others (with CUDA's own"
            text += f" overhead) hold {max(total - free - held, 0):.2f} GB."
            if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
                text += f" Its `gpu_fraction` limits the trial to {fraction * total:.2f} GB."
            return text
    return ""
