"""Environment variables: those that tell a rank who it is, and putting them back afterwards."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from lightning_tune_dp._ranks.process.layout import Rank

MASK = "CUDA_VISIBLE_DEVICES"
MASKS = (MASK, "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
"""For AMD cards Ray sets one of the other two."""
ORDER = "CUDA_DEVICE_ORDER"
"""Lightning sets it, too late for its own process. One that is started afterwards would number the cards otherwise."""
NCCL_HOST = "NCCL_HOSTID"
SET_BY_LIGHTNING = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG", ORDER)
_OF_AN_OUTER_JOB = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)

Variables = Mapping[str, str | None]
"""None stands for a variable that is not set."""


def read(names: Iterable[str]) -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in names}


def write(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


@contextmanager
def changed(variables: Variables) -> Iterator[None]:
    before = read(variables)
    write(variables)
    try:
        yield
    finally:
        write(before)


@contextmanager
def put_back() -> Iterator[None]:
    """All of them, whatever is set or removed inside."""
    before = dict(os.environ)
    try:
        yield
    finally:
        write(dict.fromkeys(os.environ) | before)


def without_outer_job() -> dict[str, str | None]:
    """A Ray that was started under srun or torchrun hands that job's ranks down to every trial."""
    return dict.fromkeys(_OF_AN_OUTER_JOB)


def like_torchrun(rank: Rank, address: str, port: int) -> dict[str, str | None]:
    return without_outer_job() | {
        "RANK": str(rank.index),
        "LOCAL_RANK": str(rank.local_rank),
        "NODE_RANK": str(rank.node_rank),
        "GROUP_RANK": str(rank.node_rank),
        "WORLD_SIZE": str(rank.world_size),
        "LOCAL_WORLD_SIZE": str(len(rank.node.devices)),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
    }
