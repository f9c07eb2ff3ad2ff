"""This process's view of the cards. An *ordinal* is the N of cuda:N; `Card.physical` is what NVML calls it."""

import itertools
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from . import journal

CAPACITY = int(os.environ["FAKE_GPUS_CAPACITY"])
LARGE = 2**26
TAKEN = [int(amount) for amount in os.environ["FAKE_GPUS_TAKEN"].split(";")[:-1]]


@dataclass(eq=False)
class Card:
    ordinal: int
    physical: int
    has_context: bool = False
    used: int = 0
    peak: int = 0
    fraction: float = 1.0
    failures: int = 0

    @property
    def device(self):
        return torch.device("cuda", self.ordinal)

    @property
    def free(self):
        return CAPACITY - TAKEN[self.physical] - self.used

    def publish(self):
        """So that other processes on the card find less room. Small tensors are left out, since a file is slow."""
        folder = Path(f"{os.environ['FAKE_GPUS_LOG']}.use", str(self.physical))
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / str(os.getpid()), "ab") as file:
            file.truncate(self.used // LARGE)

    def held_by_other_processes(self):
        files = Path(f"{os.environ['FAKE_GPUS_LOG']}.use", str(self.physical)).glob("*")
        others = (file for file in files if int(file.name) != os.getpid() and _is_alive(file.name))
        return LARGE * sum(os.stat(file).st_size for file in others)

    def note(self, event, detail, **extra):
        journal.note(event, detail, self.physical, index=self.ordinal, visible=_physical(), **extra)

    def open(self, reason):
        if not self.has_context:
            self.has_context = True
            self.note("context", reason)
        return self


def _is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/statm").read_text().split()[0] != "0"
    return False


class _Selection(threading.local):
    ordinal = 0


selection = _Selection()
_cards = None
_started_in = None


def _physical():
    return [card.physical for card in _cards]


def visible():
    """Start the runtime, if need be. From then on, changes to the mask are ignored."""
    global _cards, _started_in
    if _cards is None:
        mask = torch.cuda._parse_visible_devices()
        if any(isinstance(entry, str) for entry in mask):
            mask = torch.cuda._transform_uuid_to_ordinals(mask, torch.cuda._raw_device_uuid_nvml())
        present = itertools.takewhile(lambda physical: physical < len(TAKEN), mask)
        _cards, _started_in = [Card(*pair) for pair in enumerate(present)], os.getpid()
        journal.note("init", f"CUDA_VISIBLE_DEVICES={os.getenv('CUDA_VISIBLE_DEVICES')!r}", visible=_physical())
    return _cards


def inherited_by_fork():
    return _started_in not in (None, os.getpid())


def with_context():
    return [card for card in _cards or () if card.has_context]


def get(ordinal=None):
    """The card at an ordinal, or the thread's current one. Opens no context."""
    torch.cuda._lazy_init()
    if ordinal is None:
        ordinal = selection.ordinal
    if ordinal not in range(len(visible())):
        text = f"CUDA error: invalid device ordinal: asked for cuda:{ordinal}, and the mask holds {_physical()}"
        journal.fail(torch.AcceleratorError(text))
    return _cards[ordinal]
