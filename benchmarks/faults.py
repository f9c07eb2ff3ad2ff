"""How long a caller waits to hear that another rank has failed."""

import sys
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl

from benchmarks import job
from tests.faults import STAGES, Faulty, kill_self
from tests.models import build, loader, trainer_for
from tests.searches import notes

FAULTS = {"raises": lambda: 1 / 0, "exits": sys.exit, "is killed": kill_self}


def seconds_to_the_error(accelerator, fault):
    """For each stage."""
    return [_strike(accelerator, stage, fault) for stage in STAGES]


def _strike(accelerator, stage, fault):
    with tempfile.TemporaryDirectory() as directory:
        marker = Path(directory, "struck")
        trainer = trainer_for(
            pl, job.RANKS, accelerator=accelerator, enable_checkpointing=True, default_root_dir=directory
        )
        try:
            trainer.fit(build(pl, Faulty, stage, 1, fault, marker), loader(24, 2), loader(8, 2))
        except (ZeroDivisionError, RuntimeError):
            return time.time() - notes(marker)[0]["time"]
    raise AssertionError(f"The fit survived a fault in {stage}.")
