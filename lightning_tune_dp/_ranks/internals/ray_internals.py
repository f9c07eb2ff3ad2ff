"""Every private or developer-only name of Ray that the package uses."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, state
from ray.experimental import internal_kv

from lightning_tune_dp import _upstream

HEAD_NODE = "node:__internal_head__"
"""A resource that only the head node has."""

_RUNNER_MODULE = "ray.tune.trainable.function_trainable"
_SESSION_MODULE = "ray.train._internal.session"


def tune_session() -> Any:
    """The session of the Tune trial that this process runs, or None. Ray has no public way to ask."""
    if (runner := sys.modules.get(_RUNNER_MODULE)) is None and "ray.tune" not in sys.modules:
        return None
    get_session = getattr(sys.modules.get(_SESSION_MODULE), "get_session", None)
    if get_session is None or getattr(runner, "get_session", None) != get_session:
        raise _upstream.moved(f"`{_RUNNER_MODULE}` keeping its session in `{_SESSION_MODULE}`")
    session = get_session()
    return session if session and session.world_rank is None else None


def trial_slot(key: str, make: Callable[[], Any]) -> Any:
    """A value that lives as long as the current trial does: Tune clears the session's state when it reuses an actor."""
    session = tune_session()
    if session.get_state(key) is None:
        session.set_state(key, make())
    return session.get_state(key)


def place_of_next_checkpoint() -> tuple[str, Any]:
    """The path to which Tune will copy the current trial's next checkpoint, and its filesystem."""
    storage = copy.copy(tune_session().storage)
    storage._update_checkpoint_index({})
    return storage.checkpoint_fs_path, storage.storage_filesystem


def waits_for_tune(thread_id: int) -> bool:
    """Whether that thread is inside `tune.report`, where Tune may leave it for as long as it likes."""
    frame = sys._current_frames().get(thread_id)
    return frame is not None and any(
        caller.f_globals.get("__name__") == _SESSION_MODULE and caller.f_code.co_name == "report"
        for caller, _ in traceback.walk_stack(frame)
    )


def most_concurrent_trials() -> int | None:
    """In the driver, inside a search: the limit that the user has set. Tune tells a trainable nothing of it."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("ray.tune.tune", "run"):
            searcher = getattr(frame.f_locals.get("search_alg"), "searcher", None)
            return frame.f_locals.get("max_concurrent_trials") or getattr(searcher, "max_concurrent", None) or None
    return None


def free_gpus(node_id: str) -> int:
    return int(state.available_resources_per_node().get(node_id, {}).get("GPU", 0))


def first_to_claim(key: str) -> bool:
    """True for the first process of the cluster that calls this with `key`."""
    return not internal_kv._internal_kv_put(key, b"1", overwrite=False, namespace="lightning_tune_dp")


@contextmanager
def starting_on_loopback() -> Iterator[None]:
    """Ray reads its switch for that on import, and otherwise swaps 127.0.0.1 for the machine's outer address."""
    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
