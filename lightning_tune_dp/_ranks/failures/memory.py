"""What an out-of-memory error tells the user."""

from contextlib import suppress

import torch

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.process.cards import GB

_SIGNS = ("out of memory", "_ALLOC_FAILED", "can't allocate memory")
"""Of the CUDA runtime, of cuBLAS and cuDNN, and of the CPU's allocator, which all raise a plain RuntimeError."""


def ran_out(error: BaseException) -> bool:
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_plain or isinstance(error, torch.OutOfMemoryError)


def explain(error: BaseException, call: Call, advice: str = "", when: str = "") -> None:
    """Say who holds the memory, and what would help. Only the rank that ran out can, and before it cleans up."""
    if not ran_out(error) or "Out of memory on" in str(error):
        return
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
