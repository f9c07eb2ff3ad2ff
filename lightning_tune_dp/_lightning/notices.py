"""Warnings that an answer differs from one device's, or costs more. Any rank can have one; rank 0 says each once."""

from lightning_tune_dp._log import log
from lightning_tune_dp._tune import trial


class Notices:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._subjects: set[str] = set()
        self._unsaid: dict[str, str] = {}

    def warn(self, subject: str, text: str) -> None:
        if subject in self._subjects:
            return
        self._subjects.add(subject)
        if self._rank:
            self._unsaid[subject] = text
        elif (this_trial := trial.current()) is not None:
            this_trial.warn_once(text)
        else:
            log.warning(text)

    def is_new(self, subject: str) -> bool:
        return subject not in self._subjects

    def warn_of(self, names: list[str], text: str) -> None:
        """One warning for those of the user's attributes that have had none. `text` has "{}" in their place."""
        if new := list(filter(self.is_new, names)):
            self.warn(new[0], text.format(listed(new)))
            self._subjects.update(new)

    def take_unsaid(self) -> dict[str, str]:
        unsaid, self._unsaid = self._unsaid, {}
        return unsaid


def listed(names: list[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{name}`" for name in names[:most]) + rest
