"""The trial that this process is running, for Tune or for `optimize`."""

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import ray

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Layout
from lightning_tune_dp._tune.packing.tenant import Tenant
from lightning_tune_dp._tune.request import Request
from lightning_tune_dp._tune.reservation import Bundle, Reservation

KEY = "lightning_tune_dp"
"""Our entry, both in a Lightning file and in the metadata of Tune's checkpoint. Users store these."""
FORMAT = 3
_SECONDS_TO_UNWIND = 600
"""Tune gives a stopped trial 2, and then fails the next one on that actor. Loggers and NCCL can take longer."""


def check_format(found: int, newest: int, what: str) -> None:
    if found > newest:
        raise ValueError(
            f"{what} has format {found}, and this release of lightning_tune_dp reads formats up to {newest}. It was "
            "written by a later one: run `pip install --upgrade lightning-tune-dp`."
        )


def note_in(checkpoint: Any) -> dict[str, Any] | None:
    """Our entry in the metadata of one of Tune's checkpoints."""
    note: dict[str, Any] | None = checkpoint.get_metadata().get(KEY) if checkpoint else None
    if note is not None:
        check_format(note["format"], FORMAT, f"The checkpoint {checkpoint.path}")
    return note


@dataclass
class Borrowed:
    """A device that a trial has trained on beside its own. The times are Unix times."""

    card: str
    held_from: float
    working_from: float
    until: float | None = None

    def __str__(self) -> str:
        return f"{self.card} {self.held_from:.3f} {self.working_from:.3f} {self.until or math.inf:.3f}"


@dataclass
class Trial:
    id: str
    reservation: Reservation
    checkpoint: Any
    """What Tune gave the trial to start from. `tune.get_checkpoint` moves on with each report."""
    under_tune: bool = True
    shares_files_in: str = ""
    """The call of `optimize` whose trials run side by side with this one, in one directory."""
    say: Callable[[str], None] = log.info
    tenant: Tenant | None = None
    """Under `devices="auto"`."""
    masks: environment.Variables = field(default_factory=dict)
    """Which cards it sees, as the variables were before any of the user's code ran."""
    obstacle_to_growth: str = ""
    meters: dict[str, float] = field(default_factory=dict)
    """The result fields of memory and speed, over all of its calls."""
    progress: dict[str, Any] = field(default_factory=dict)
    """In a study: further result fields, which the caller gets with each message."""
    ends_its_process: bool = False
    """In a study: it leaves something behind that the next trial must not find."""
    needs_one_rank: Callable[[], bool] = bool
    """Asked before each call of a Trainer."""
    around_a_call: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    """Given the Trainer, on rank 0."""
    started_at: float = field(default_factory=time.time)
    working_from: float | None = None
    """When its ranks were up and it had its first batch, or began its first other call."""
    cards: list[str] = field(default_factory=list)
    """Those of its last call, as "node/gpu3"."""
    borrowed: list[Borrowed] = field(default_factory=list)
    models_behind_the_score: int = 0
    """How many have been fitted in a row that report the same metrics, as the folds of a cross-validation do."""
    last_fit: tuple[Callable[[], Any], set[str]] = field(default_factory=lambda: (lambda: None, set()))
    """A weak reference to the model that reported last, and the names of its metrics."""
    first_draws: str = ""
    """The state of the global generators as its function first began, for its checkpoints."""
    repeated_seed: int | None = None
    """torch's, if that state was put back."""
    used_its_ranks: bool = False
    reporting_calls: int = 0
    last_checkpoint_id: str | None = None
    """The trial's own id before its first checkpoint, and None after one that it did not write."""
    unsaved_results: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=1000))
    """Those reported since the last checkpoint. The limit is for trials that never write one."""
    _said: set[str] = field(default_factory=set)

    def start(self, name: str) -> None:
        """Under `optimize`, the process is ready before the study has a trial for it."""
        self.id, self.started_at = name, time.time()

    def on_its_seat(self) -> AbstractContextManager[None]:
        """Around the user's function."""
        return self.tenant.running(self.id) if self.tenant else nullcontext()

    def note_report(self, model: Any, names: set[str]) -> None:
        last_model, last_names = self.last_fit
        if last_model() is not model:
            self.models_behind_the_score = self.models_behind_the_score + 1 if names & last_names else 1
        self.last_fit = weakref.ref(model), names

    def take_back_its_cards(self) -> bool:
        """Returns whether the program had set a mask, with which all trials would meet on the same cards."""
        has_strayed = environment.read(self.masks) != self.masks
        environment.write(self.masks)
        return has_strayed

    def layout(self, *, gpu: bool, devices: int = 1) -> Layout:
        """For a call."""
        if self.take_back_its_cards():
            self.warn_once(f"The program's {environment.MASK} is overridden: each trial runs on its own devices.")
        return self.reservation.layout(gpu=gpu, devices=devices)

    def can_use_its_gpus(self) -> bool:
        """Whether it holds GPUs that torch can use. Warns if it holds some that torch cannot."""
        import torch

        if not self.reservation.holds_gpus or torch.cuda.device_count():
            return self.reservation.holds_gpus
        cause = "torch finds no working NVIDIA driver or card"
        if not torch.backends.cuda.is_built():
            cause = f"torch {torch.__version__} was built without CUDA"
        ranks = self.reservation.devices
        advice = "`lightning-tune-dp check` shows what this machine has."
        if torch.backends.mps.is_available():
            cause, advice = "the ranks cannot run on Apple silicon", 'Pass `accelerator="cpu"` to `with_devices`.'
        self.warn_once(
            f"This trial holds {count(ranks, 'GPU')}, but {cause}. It runs {count(ranks, 'CPU rank')} instead. "
            + advice
        )
        return False

    def is_new(self, message: str) -> bool:
        """True the first time in this trial."""
        new = message not in self._said
        self._said.add(message)
        return new

    def warn_once(self, message: str) -> None:
        if self.is_new(message):
            log.warning(message)


_of_a_study: Trial | None = None


def current() -> Trial | None:
    return _of_a_study or begin(None)


def of_tune() -> Trial | None:
    return begin(None)


@contextmanager
def in_a_study(request: Request, bundle: Bundle, *, leased: bool) -> Iterator[Trial]:
    global _of_a_study
    _of_a_study = Trial("", _reservation([bundle] * request.num_nodes, request, leased), None, under_tune=False)
    try:
        yield _of_a_study
    finally:
        _of_a_study = None


def _reservation(held: list[Bundle], request: Request | None, leased: bool) -> Reservation:
    machines = {}
    if len(held) > 1:
        machines = ray.util.placement_group_table(ray.util.get_current_placement_group())["bundles_to_node_id"]
    return Reservation.read(held, machines, request, leased=leased)


def begin(request: Request | None, *, leased: bool = False) -> Trial | None:
    """The first call in a trial fixes its record. `with_devices` makes that call, if it is used."""
    if ray_internals.tune_session() is None:
        return None
    from ray import tune

    def read() -> Trial:
        os.environ.setdefault("TUNE_FUNCTION_THREAD_TIMEOUT_S", str(_SECONDS_TO_UNWIND))
        return Trial(tune.get_context().get_trial_id(), _reservation(bundles(), request, leased), tune.get_checkpoint())

    trial: Trial = ray_internals.trial_slot(__name__, read)
    return trial


def bundles() -> list[Bundle]:
    from ray import tune

    resources = tune.get_context().get_trial_resources()
    return [{}] if resources.head_bundle_is_empty else list(resources.bundles)
