"""Make a CPU-only torch behave as if it had CUDA."""

import torch

from . import batch_norm, bindings, collectives, memory, sharing, streams, threads


def plug_in():
    if torch.version.cuda or torch.version.hip:
        raise ImportError(f"fake GPUs work with a CPU-only torch, not with {torch.__version__}")
    for part in (bindings, streams, memory, sharing, collectives, threads, batch_norm):
        part.patch()
