"""Warnings that an answer differs from one device's, or costs more. Any rank can have one; rank 0 says each once."""

from lightning_tune_dp._log import log
from lightning_tune_dp._tune import trial


class Notices:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._subjects: set[str] = set()
        self._unsaid: list[tuple[list[str], str]] = []

    def warn(self, subject: str, text: str) -> None:
        self.warn_of([subject], text)

    def warn_of(self, names: list[str], text: str) -> None:
        """One warning for those of the user's attributes that have had none. `text` has "{}" in their place."""
        if not (new := list(filter(self.is_new, dict.fromkeys(names)))):
            return
        self._subjects.update(new)
        if self._rank:
            self._unsaid.append((new, text))
        else:
            this_trial = trial.current()
            (log.warning if this_trial is None else this_trial.warn_once)(text.replace("{}", listed(new)))

    def say(self, subject: str, text: str) -> None:
        """Once, at INFO. Every rank has the same to say."""
        if self.is_new(subject):
            self._subjects.add(subject)
            this_trial = trial.current()
            if self._rank == 0 and (this_trial is None or this_trial.is_new(text)):
                log.info(text)

    def is_new(self, subject: str) -> bool:
        return subject not in self._subjects

    def take_unsaid(self) -> list[tuple[list[str], str]]:
        """The arguments for rank 0's `warn_of`."""
        unsaid, self._unsaid = self._unsaid, []
        return unsaid


def listed(names: list[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{name}`" for name in names[:most]) + rest
