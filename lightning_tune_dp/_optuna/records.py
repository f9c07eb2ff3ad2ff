"""A folder for `timeline`, in the form of Tune's: one folder for each trial, with a line of JSON in result.json."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

import optuna


class Records:
    def __init__(self, folder: Path, study: optuna.Study, digits: int = 1) -> None:
        self._folder, self._digits = folder, digits
        self._folder.mkdir(parents=True, exist_ok=True)
        self._names = study.metric_names or ["value", *(f"value_{n}" for n in range(1, len(study.directions)))]
        self._direction = study.directions[0].name.lower()

    @classmethod
    def under(cls, storage_path: str | os.PathLike[str], study: optuna.Study) -> "Records":
        return cls(Path(storage_path).expanduser().resolve() / re.sub(r"[^\w-]", "_", study.study_name), study, 5)

    def write(self, trial: optuna.trial.FrozenTrial, fields: dict[str, Any]) -> None:
        result = dict(zip(self._names, trial.values or (), strict=False)) | fields
        result |= {"ranks/reported_at": time.time(), "config": trial.params}
        result |= {"optuna/state": trial.state.name, "optuna/direction": self._direction}
        folder = self._folder / f"trial_{trial.number:0{self._digits}}"
        folder.mkdir(exist_ok=True)
        (folder / "result.json").write_text(json.dumps(result, default=repr) + "\n")
