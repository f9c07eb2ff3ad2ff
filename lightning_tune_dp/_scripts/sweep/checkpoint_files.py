"""Moves the checkpoints that a trial has written elsewhere into its folder, or the next trial would find them.

Each is noted in a file before it is written, so that this can be done for a trial that was killed.
"""

import json
import os
import shutil
from pathlib import Path

from lightning_tune_dp._optuna.file_uses import OWN_NOTES

LIST = f"checkpoints{OWN_NOTES}"


def note(folder: Path, path: str, own: str, *, is_needed_there: bool = False) -> None:
    with (folder / LIST).open("a") as file:
        print(json.dumps([path, own, is_needed_there]), file=file)


def collect(folder: Path) -> None:
    """By a copy, since reading a file shows whether a neighbour has written it too."""
    if not (file := folder / LIST).exists():
        return
    noted = dict.fromkeys(tuple(json.loads(line)) for line in file.read_text().splitlines())
    found = [each for each in noted if os.path.isfile(each[0])]
    for path, own, _ in found:
        os.makedirs(os.path.dirname(own), exist_ok=True)
        shutil.copyfile(path, own)
    for path, _, is_needed_there in found:
        if not is_needed_there:
            os.remove(path)
    file.unlink()
