"""What keeps a machine's cards from being used. Run as a module, it fails if torch cannot use them."""

import os
import shutil
import sys

from lightning_tune_dp._log import count
from lightning_tune_dp._ranks.process import cards, environment

_SHARED_MEMORY_GB = 0.5


def why_torch_cannot_use_the_cards() -> str | None:
    import torch

    if not (found := cards.survey()):
        return None
    driver, built_for = cards.cuda_of_driver(), torch.version.cuda
    has = f"This machine has {count(len(found), 'GPU')}"
    wanted = "a CUDA build of torch" if driver is None else f"a build of torch for CUDA {driver[0]}.x or older"
    cure = f"Install {wanted}; pytorch.org lists them."
    if built_for is None:
        return f"{has}, but torch {torch.__version__} was built without CUDA. {cure}"
    if driver is not None and int(built_for.partition(".")[0]) > driver[0]:  # within a major version any will do
        return (
            f"{has} and a driver for CUDA {driver[0]}.{driver[1]}, but torch {torch.__version__} was built for CUDA "
            f"{built_for}. {cure} Or upgrade the driver."
        )
    return None


def remark_on_shared_memory(gpus: int) -> str | None:
    if (
        gpus < 2
        or not os.path.isdir("/dev/shm")
        or (free := shutil.disk_usage("/dev/shm").free) >= _SHARED_MEMORY_GB * cards.GB
    ):
        return None
    return (
        f'/dev/shm has only {free / 2**20:.0f} MB free. NCCL fails there with an "unhandled system error" between '
        "cards that have no peer access. Start the container with `--shm-size=1g`, or more."
    )


if __name__ == "__main__" and os.environ.get(environment.MASK) != "" and (problem := why_torch_cannot_use_the_cards()):
    sys.exit(f'{problem} To run on the CPU instead, set {environment.MASK}="".')
