"""A pretend multi-GPU machine, so that tests take the real `accelerator="gpu"` path on a CPU-only torch.

    python tests/fake_gpus/run.py --gpus 8 --busy 0:14 --log run.jsonl -- python train.py

The command and its descendants see the cards through NVML and through torch. `log.py` reads back which physical card
each process used. Needs Linux and gcc. Written against the private functions of torch 2.13.

Enforced, because it decides where a process ends up:

- CUDA_VISIBLE_DEVICES (indices or UUIDs) is read once, when the runtime starts. A later fork gets no CUDA.
- An ordinal beyond the mask is an error. Bare "cuda" means the calling thread's current device, 0 to begin with.
- A tensor, a stream, pinning, `set_device`, `synchronize` and `mem_get_info` each open a context.
- Results stay on the device of their operands. Operands on two devices, and `.numpy()` on a card, are errors.
- A saved, pickled or queued tensor comes back on the ordinal that it left from.
- Going over a card's free memory, or over the process's fraction, is an OutOfMemoryError.
- NCCL takes no CPU tensors, no two ranks on one card, and no rank that switches card without the others.

A CUDA function with no stand-in raises NotImplementedError and names itself. The rules were not checked against
hardware, and these things are left out:

- Timing, asynchrony, GPU numerics, autocast, CUDA graphs, DataParallel, MIG and multiple hosts.
- CUDA-only kernels, other than SyncBatchNorm's.
- Memory other than tensors and `--busy`. Other processes' tensors count from 64 MB on.
- Random numbers always come from the CPU generator.
- Devices of tensors born in C++ (gradients inside hooks), and checks during backward.
- `storage.device` and `repr(tensor)` say CPU, though `torch.serialization.location_tag` names the card.
"""
