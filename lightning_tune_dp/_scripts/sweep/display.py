"""What a sweep shows: a live table on a terminal, a line for each trial, and a summary at its end."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from lightning_tune_dp._log import count
from lightning_tune_dp._optuna.open_trials import OpenTrial
from lightning_tune_dp._scripts.sweep import fields
from lightning_tune_dp._scripts.sweep.command import Command
from lightning_tune_dp._scripts.sweep.folder import OUTPUT, of_trial

_WORDS = {TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_BEST_SHOWN = 5
_LAST_LINES = 12
_BYTES_OF_A_TAIL = 16_000


class Display:
    def __init__(self, study: optuna.Study, command: Command, metric: str, folder: Path, total: int | None) -> None:
        self._command, self._metric, self._folder, self._total = command, metric, folder, total
        self._sign = 1 if study.direction is optuna.study.StudyDirection.MINIMIZE else -1
        self._ended = [each for each in study.get_trials() if each.state.is_finished()]

    @property
    def done(self) -> int:
        return len(self._ended)

    @property
    def ranking(self) -> list[FrozenTrial]:
        complete = [each for each in self._ended if each.state is TrialState.COMPLETE]
        return sorted(complete, key=lambda each: (self._sign * each.values[0], each.number))

    @contextmanager
    def live(self, running: Callable[[], Sequence[OpenTrial]]) -> Iterator[None]:
        """Another thread draws it, so it reads nothing from the study."""
        console = Console()
        table = Live(console=console, get_renderable=lambda: self._table(list(running())), transient=True)
        with table if console.is_terminal else nullcontext():
            yield

    def _table(self, running: Sequence[OpenTrial]) -> Table:
        best = "".join(f" Best so far: {self._scored(each)}." for each in self.ranking[:1])
        title = Text(f"{self._progress} done, {len(running)} running.{best}")
        table = Table(title=title, title_justify="left", box=None, expand=True)
        for heading in ("trial", "cards", "epoch", self._metric, "values"):
            table.add_column(Text(heading), ratio=1 if heading == "values" else None, no_wrap=True)
        for each in running:
            known = dict(each.fields)
            cards = [card.rpartition("/")[2] for card in known.get("ranks/cards", "").split(",")]
            latest = f"{known[fields.LATEST]:.6g}" if fields.LATEST in known else ""
            row = (
                known.get(fields.NUMBER, ""),
                " ".join(cards),
                known.get(fields.EPOCH, ""),
                latest,
                known.get(fields.VALUES, ""),
            )
            table.add_row(*(Text(str(cell)) for cell in row))
        return table

    @property
    def _progress(self) -> str:
        return count(self.done, "trial") if self._total is None else f"{self.done} of {count(self._total, 'trial')}"

    def _scored(self, trial: FrozenTrial) -> str:
        return f"trial {trial.number}, {self._metric} {trial.values[0]:.6g}"

    def note_ended(self, trial: FrozenTrial) -> None:
        self._ended.append(trial)
        outcome = f"{self._metric} {trial.values[0]:.6g}" if trial.values else ""
        if trial.state is not TrialState.COMPLETE:
            outcome = f"{trial.state.name}{outcome and ' at '}{outcome}"
        print(
            f"Trial {trial.number}: {outcome}  {self._command.describe(trial.params)}  ({self._progress})", flush=True
        )
        if trial.state is TrialState.FAIL:
            print(self._failure_of(trial), flush=True)

    def _failure_of(self, trial: FrozenTrial) -> str:
        file, error = of_trial(self._folder, trial.number) / OUTPUT, trial.user_attrs.get("error", "")
        lines = _last_lines(file)
        said = [] if error.strip() and error.strip() in "\n".join(lines) else error.splitlines()
        return "\n".join([*(f"  | {line}" for line in lines), *(f"  {line}" for line in said), f"  All of it: {file}"])

    def summary(self) -> str:
        if not (ranking := self.ranking):
            failed = [each.user_attrs.get("error", "") for each in self._ended if each.state is TrialState.FAIL]
            return "No trial has completed." + "".join(f" The first to fail:\n{error}" for error in failed[:1])
        states = [each.state for each in self._ended]
        others = [f", {n} {word}" for state, word in _WORDS.items() if (n := states.count(state))]
        lines = ["", f"{count(len(ranking), 'trial')} complete{''.join(others)}. The best:"]
        lines += [f"  {self._scored(each)}  {self._command.describe(each.params)}" for each in ranking[:_BEST_SHOWN]]
        lines += ["To repeat the best:", f"  {self._command.to_type(ranking[0].params)}"]
        checkpoint = ranking[0].user_attrs.get("checkpoint")
        lines += ["Its checkpoint:", f"  {checkpoint}"] if checkpoint else ["Its Trainer has saved no checkpoint."]
        lines += ["To see what ran where:", f"  lightning-tune-dp timeline {shlex.quote(str(self._folder))}"]
        return "\n".join(lines)


def _last_lines(file: Path) -> list[str]:
    """A progress bar counts as the last state of its line."""
    with suppress(OSError), file.open("rb") as opened:
        opened.seek(max(file.stat().st_size - _BYTES_OF_A_TAIL, 0))
        lines = (line.rstrip().rpartition("\r")[2] for line in opened.read().decode(errors="replace").split("\n"))
        return [plain for line in lines if (plain := Text.from_ansi(line).plain).strip()][-_LAST_LINES:]
    return []
