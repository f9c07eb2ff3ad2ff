"""Checkpoints that a trial has stored and Tune has forgotten.

Tune saves its own state only every ten seconds or so. After a killed driver, `Tuner.restore` therefore starts a trial
some epochs back, though the later checkpoints are still in its folder. So each checkpoint names the one before it and
holds the results in between, and a trial begins by handing Tune whatever follows the checkpoint that it was given.
"""

import uuid
import zlib
from contextlib import suppress
from typing import Any

from pyarrow import fs
from ray import tune

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._tune import checkpoint_staging
from lightning_tune_dp._tune.trial import KEY, Trial, note_in

_TAIL_BYTES = 2**16
"""torch's files are zip archives, which end with checksums of their parts."""


def report(trial: Trial, result: dict[str, Any], checkpoint: tune.Checkpoint | None) -> None:
    """`tune.report`, in a way that `catch_up` can repeat."""
    trial.unsaved_results.append(dict(result))
    if checkpoint is not None:
        note, own_id = checkpoint.get_metadata()[KEY], f"{trial.id}/{uuid.uuid4().hex}"
        note |= {"id": own_id, "follows": trial.last_checkpoint_id, "results": list(trial.unsaved_results)}
        checkpoint.set_metadata({KEY: note | {"files": _fingerprint(checkpoint, note["filename"])}})
        trial.last_checkpoint_id = own_id
        trial.unsaved_results.clear()
    tune.report(result, checkpoint=checkpoint)


def catch_up(trial: Trial) -> None:
    """Afterwards `tune.get_checkpoint()` is the trial's newest whole checkpoint."""
    given = trial.id if trial.checkpoint is None else (note_in(trial.checkpoint) or {}).get("id", "")
    if not given.startswith(trial.id):  # a donor's under PBT, so what is in the folder belongs to another config
        return
    trial.last_checkpoint_id = given
    while (note := _note_if_whole(stored := _next_in_folder())) and note.get("follows") == trial.last_checkpoint_id:
        note_in(stored)  # refuses a later format
        *earlier, last = note["results"]
        log.info("Trial %s: found a checkpoint and %s that Tune had lost.", trial.id, count(len(earlier) + 1, "result"))
        for result in earlier:
            tune.report(result)
        with checkpoint_staging.in_memory() as (_, copy):  # Tune will write it to where it is now
            sides = {"source_filesystem": stored.filesystem, "destination_filesystem": copy.filesystem}
            fs.copy_files(stored.path, copy.path, use_threads=False, **sides)
            tune.report(last, checkpoint=copy)
        trial.checkpoint, trial.last_checkpoint_id = stored, note["id"]


def _next_in_folder() -> tune.Checkpoint:
    return tune.Checkpoint(*ray_internals.next_checkpoint_path())


def _note_if_whole(checkpoint: tune.Checkpoint) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError):  # it is not there, was cut short, or is not ours
        note: dict[str, Any] = checkpoint.get_metadata()[KEY]
        if note["files"] and note["files"] == _fingerprint(checkpoint, note["filename"]):
            return note
    return None


def _fingerprint(checkpoint: tune.Checkpoint, filename: str) -> list[list[int]]:
    """The size and a checksum of the end of each file. A checkpoint plugin may write a folder of them."""
    storage: fs.FileSystem = checkpoint.filesystem
    top = storage.get_file_info(f"{checkpoint.path}/{filename}")
    is_folder = top.type == fs.FileType.Directory
    entries = storage.get_file_info(fs.FileSelector(top.path, recursive=True)) if is_folder else [top]
    prints = []
    for entry in entries:
        if entry.is_file:
            with storage.open_input_file(entry.path) as file:
                file.seek(max(entry.size - _TAIL_BYTES, 0))
                prints.append([entry.size, zlib.crc32(file.read(_TAIL_BYTES))])
    return sorted(prints)
