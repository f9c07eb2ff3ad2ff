"""What `devices="auto"` adds to a trial of Tune's."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune

from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.packing.tenant import NeedsRoomError, Tenant


@contextmanager
def around(this: trial.Trial) -> Iterator[None]:
    """A trial that will start over takes back what it has put into its own working folder."""
    if this.tenant is None:
        yield
        return
    folder = Path(ray_internals.working_folder())
    before = set(folder.glob("*"))
    try:
        with this.on_its_seat(), ray_internals.report_seam().wrapped(partial(_report, this.tenant)):
            yield
    except NeedsRoomError:
        for path in () if tune.get_checkpoint() else set(folder.glob("*")) - before:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() and not path.is_symlink() else path.unlink()
        raise


def _report(tenant: Tenant, report: Callable[..., None], metrics: Any, checkpoint: Any = None, **options: Any) -> None:
    tenant.judge()
    is_ours = trial.note_in(checkpoint) is not None
    report(metrics, checkpoint=checkpoint, **options)
    if checkpoint is not None:
        tenant.note_checkpoint(is_ours=is_ours)
