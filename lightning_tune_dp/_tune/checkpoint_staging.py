"""Somewhere to write a checkpoint until Tune has copied it. Each gives a URL to write under, and its `Checkpoint`."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec
import pyarrow.fs
from ray import tune


@contextmanager
def in_memory() -> Iterator[tuple[str, tune.Checkpoint]]:
    """Tune may end the process inside `report`, with no time to clean up. This way nothing is left."""
    memory, path = fsspec.filesystem("memory"), f"/lightning_tune_dp-{uuid.uuid4().hex}"
    memory.mkdir(path)
    try:
        yield f"memory://{path}", tune.Checkpoint(path, pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(memory)))
    finally:
        memory.rm(path, recursive=True)


@contextmanager
def on_disk() -> Iterator[tuple[str, tune.Checkpoint]]:
    """For checkpoint plugins that may not understand a URL."""
    with tempfile.TemporaryDirectory() as directory:
        yield directory, tune.Checkpoint(directory)
