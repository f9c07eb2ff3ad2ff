"""What `tune.get_context()` and `tune.get_checkpoint()` tell a hook on the other ranks, which have no session."""

import pickle
import sys
from contextlib import AbstractContextManager
from typing import Any

from ray import cloudpickle

from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._upstream import set_for_a_while

_FACTS = ("experiment_name", "trial_name", "trial_id", "trial_dir", "trial_resources", "loaded_checkpoint")
_OF_RAY_TRAIN = ("world_rank", "world_size", "local_rank", "local_world_size", "node_rank")
"""They are None in a trial of Tune's, by which Ray knows one."""


def capture() -> dict[str, bytes]:
    """Pickled, since reading some of them imports Tune, which most ranks never need."""
    session = ray_internals.tune_session()
    return {name: cloudpickle.dumps(getattr(session, name)) for name in _FACTS} if session else {}


def adopted(facts: dict[str, bytes]) -> AbstractContextManager[None]:
    """Once `ray_internals.SESSION_MODULE` has been imported."""
    return set_for_a_while(sys.modules[ray_internals.SESSION_MODULE], "_session", _Session(facts))


class _Session:
    is_a_stand_in = True

    def __init__(self, facts: dict[str, bytes]) -> None:
        self._facts = facts

    def __getattr__(self, name: str) -> Any:
        if name in _OF_RAY_TRAIN:
            return None
        if name not in _FACTS:
            raise AttributeError(f"Only rank 0 has the `{name}` of Tune's session.")
        return pickle.loads(self._facts[name])

    def report(self, *args: Any, **kwargs: Any) -> None:
        """Rank 0 runs the same hook, and reports."""
