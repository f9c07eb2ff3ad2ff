"""Read the folder of a Tune experiment, or that of `optimize`, into plain records.

Only JSON is read, never Tune's pickles, so a folder from someone else is safe to open and Ray need not be installed.
The search may still be writing: whatever cannot be parsed is skipped.
"""

import json
import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

_STATE_FILES = "experiment_state-*.json"

# The numbers that Tune adds to a result by itself (ray.tune.result).
_TUNE_KEYS = frozenset(
    {
        "episodes_total",
        "iterations_since_restore",
        "pid",
        "time_since_restore",
        "time_this_iter_s",
        "time_total_s",
        "timestamp",
        "timesteps_since_restore",
        "timesteps_total",
        "training_iteration",
    }
)


class TrialStatus(Enum):
    FINISHED = "finished"
    STOPPED = "stopped early"
    FAILED = "failed"
    UNFINISHED = "unfinished"


_OPTUNA_STATES = {"COMPLETE": TrialStatus.FINISHED, "PRUNED": TrialStatus.STOPPED, "FAIL": TrialStatus.FAILED}


@dataclass(frozen=True)
class Card:
    """Where a rank ran. `name` is "gpu3", or "cpu" for every CPU rank of the node."""

    node: str
    name: str

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


@dataclass(frozen=True)
class Attempt:
    """One stay of a trial on its cards (one for each rank), from its start to its last report, in Unix time."""

    cards: tuple[Card, ...]
    gpu_fraction: float
    start: float
    end: float
    start_up: float = 0.0
    """Its first seconds, which went into starting processes and importing."""
    loans: tuple["Attempt", ...] = ()
    """Its stays on the devices that it has borrowed, one card each."""


@dataclass(frozen=True)
class Trial:
    """`metrics` holds the last value of every number that the trial reported, which may be NaN."""

    name: str
    status: TrialStatus
    attempts: tuple[Attempt, ...]
    metrics: dict[str, float]
    mode: str | None = None
    """ "min" or "max", which only a study records."""
    config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Search:
    folder: Path
    trials: tuple[Trial, ...]

    @property
    def metric_names(self) -> list[str]:
        """Every reported number, in the order of first appearance."""
        return list(dict.fromkeys(name for trial in self.trials for name in trial.metrics))

    @property
    def user_metric_names(self) -> list[str]:
        return [name for name in self.metric_names if name not in _TUNE_KEYS and not name.startswith("ranks/")]


@dataclass(frozen=True)
class _SavedState:
    """What the experiment state says about one trial. It can lag behind the trial's results."""

    name: str | None = None
    status: str | None = None
    done: bool = False


def read_search(results_dir: Path) -> Search:
    """Read an experiment folder, or a storage folder that holds exactly one.

    Raises:
        ValueError: The folder is unreadable, or holds no search, or several.
    """
    try:
        folder = _find_experiment(results_dir)
        states = _read_states(folder)
        names = {path.name for path in _subfolders(folder) if _is_trial(path)} | states.keys()
        read = [_read_trial(folder / name, states.get(name, _SavedState())) for name in sorted(names)]
    except OSError as error:
        raise ValueError(
            f"Cannot read the search in {str(results_dir)!r}: {error}. Give a readable experiment folder."
        ) from error

    # ASHA and stop rules also set `done` on a trial that went the whole way, which is no early stop.
    greatest = max((trial.metrics.get("training_iteration", 0) for trial, _ in read), default=0)
    trials = [
        replace(trial, status=TrialStatus.FINISHED)
        if done and trial.status is TrialStatus.STOPPED and trial.metrics.get("training_iteration", 0) >= greatest
        else trial
        for trial, done in read
    ]
    return Search(folder, tuple(trials))


def _find_experiment(folder: Path) -> Path:
    asked = f"Expected a Tune search in {str(folder)!r}"
    advice = "Give the experiment folder, <storage_path>/<name> of the RunConfig, such as ~/ray_results/my_search."
    if not folder.is_dir():
        found = "that is a file" if folder.exists() else "there is no such local folder"
        raise ValueError(f"{asked}, but {found}. {advice}")
    if _is_experiment(folder):
        return folder
    if _is_trial(folder):
        raise ValueError(f"{asked}, but that is one trial's folder. Give its parent: {_typed(folder.resolve().parent)}")
    experiments = [path for path in _subfolders(folder) if _is_experiment(path)]
    if not experiments:
        raise ValueError(f"{asked}, but found no {_STATE_FILES} and no trial folder with a result.json. {advice}")
    if len(experiments) > 1:
        choices = "".join(f"\n  {_typed(path)}" for path in experiments)
        raise ValueError(f"{asked}, but found {len(experiments)} searches. Give one of them:{choices}")
    return experiments[0]


def _typed(path: Path) -> str:
    return shlex.quote(str(path)) if str(path).isprintable() else repr(str(path))


def _subfolders(folder: Path) -> list[Path]:
    # glob, unlike iterdir, passes over a folder that we may not list, such as lost+found in a storage folder.
    return sorted(path for path in folder.glob("*") if path.is_dir())


def _is_trial(folder: Path) -> bool:
    return any(folder.glob("result.json")) or any(folder.glob("error.txt"))


def _is_experiment(folder: Path) -> bool:
    return any(folder.glob(_STATE_FILES)) or any(_is_trial(path) for path in _subfolders(folder))


def _read_states(folder: Path) -> dict[str, _SavedState]:
    """Map the name of each trial's folder to its saved state."""
    states = {}
    # Each restore writes a new file with the date in its name, so the later one wins.
    for path in sorted(folder.glob(_STATE_FILES)):
        try:
            for trial_json, run_json in json.loads(path.read_bytes())["trial_data"]:
                trial, run = json.loads(trial_json), json.loads(run_json)
                name = trial.get("custom_trial_name") or f"{trial['trainable_name']}_{trial['trial_id']}"
                done = (run.get("last_result") or {}).get("done") is True
                subfolder = Path(trial.get("relative_logdir") or trial["trial_id"]).name
                states[subfolder] = _SavedState(str(name), trial["status"], done)
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # Half written, or another Ray's format: the results alone still make a timeline.
    return states


def _read_trial(folder: Path, state: _SavedState) -> tuple[Trial, bool]:
    """Return the trial, and whether its last result has `done` set."""
    attempts: dict[float, Attempt] = {}
    metrics: dict[str, float] = {}
    config: dict[str, Any] = {}
    done, told, mode = False, None, None
    for result in _read_results(folder / "result.json"):
        done = result.get("done") is True
        told = _OPTUNA_STATES.get(str(result.get("optuna/state")))
        mode = {"minimize": "min", "maximize": "max"}.get(str(result.get("optuna/direction")))
        config = result["config"] if isinstance(result.get("config"), dict) else config
        metrics.update(_numbers({key: value for key, value in result.items() if key != "config"}))
        if attempt := _read_attempt(result):
            attempts[attempt.start] = attempt
    status = told or _status(state, done=done, has_error=(folder / "error.txt").exists())
    ordered = tuple(attempts[start] for start in sorted(attempts))
    return Trial(state.name or folder.name, status, ordered, metrics, mode, config), done


def _status(state: _SavedState, *, done: bool, has_error: bool) -> TrialStatus:
    # error.txt outlives a retry that succeeds, so it decides only where there is no saved status.
    if state.status == "ERROR":
        return TrialStatus.FAILED
    if done:
        return TrialStatus.STOPPED
    if state.status == "TERMINATED":
        # A function that returned has `done` in the saved state only. A trial ended from outside, as by a time
        # budget, has it nowhere.
        return TrialStatus.FINISHED if state.done else TrialStatus.STOPPED
    if state.status is None:
        return TrialStatus.FAILED if has_error else TrialStatus.FINISHED
    return TrialStatus.UNFINISHED


def _read_results(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                result = json.loads(line)
            except ValueError:
                continue
            if isinstance(result, dict):
                yield result


def _numbers(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the numbers in a result, with nested keys joined by "/" as Tune does."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, float) or (type(value) is int and value.bit_length() < 1024):
            yield prefix + key, float(value)


def _read_attempt(result: dict[str, Any]) -> Attempt | None:
    try:
        start, end = float(result["ranks/started_at"]), float(result["ranks/reported_at"])
        start_up = float(result.get("ranks/working_from", start)) - start
        fraction = float(result.get("ranks/gpu_fraction", 1.0))
        entries = [entry.rpartition("/") for entry in result["ranks/cards"].split(",") if entry]
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    if not entries or not math.isfinite(end - start):
        return None
    start_up = start_up if 0 < start_up <= end - start else 0.0
    cards = tuple(Card(node, name) for node, _, name in entries)
    loans = list(_read_loans(result.get("ranks/borrowed")))
    own = cards[: max(len(cards) - sum(loan.end == math.inf for loan in loans), 1)]
    ended = tuple(replace(loan, end=min(loan.end, end)) for loan in loans if loan.start + loan.start_up <= end)
    return Attempt(own, fraction if 0 < fraction <= 1 else 1.0, start, max(start, end), start_up, ended)


def _read_loans(text: object) -> Iterator[Attempt]:
    for entry in text.split(",") if isinstance(text, str) else ():
        with suppress(ValueError):
            card, *times = entry.split()
            (start, working, end), (node, _, name) = map(float, times), card.rpartition("/")
            if 0 < start <= working <= end:
                yield Attempt((Card(node, name),), 1.0, start, end, working - start)
