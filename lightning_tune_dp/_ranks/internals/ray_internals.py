"""Every private or developer-only name of Ray that the package uses, but for those of Tune's controller."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import ray
from ray._private import ray_constants, state, worker
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lightning_tune_dp import _upstream

HEAD_NODE = "node:__internal_head__"
"""A resource that only the head node has."""

_NAMESPACE = "lightning_tune_dp"
_LOAN = "memory", 4096
"""Marks the request for a loan, which Ray counts as waiting for as long as its process starts."""
_RUNNER_MODULE = "ray.tune.trainable.function_trainable"
SESSION_MODULE = "ray.train._internal.session"


def session_folder() -> str | None:
    """On a local disk that all processes of this node share, if this one is on a node."""
    node = worker._global_node if ray.is_initialized() else None
    return None if node is None else str(node.get_session_dir_path())


def tune_session() -> Any:
    """The session of the Tune trial that this process runs, or None. Ray has no public way to ask."""
    if (runner := sys.modules.get(_RUNNER_MODULE)) is None and "ray.tune" not in sys.modules:
        return None
    get_session = getattr(sys.modules.get(SESSION_MODULE), "get_session", None)
    if get_session is None or getattr(runner, "get_session", None) != get_session:
        raise _upstream.moved(f"`{_RUNNER_MODULE}` keeping its session in `{SESSION_MODULE}`")
    session = get_session()
    return session if session and session.world_rank is None and not hasattr(session, "is_a_stand_in") else None


def trial_slot(key: str, make: Callable[[], Any]) -> Any:
    """A value that lives as long as the current trial does: Tune clears the session's state when it reuses an actor."""
    session = tune_session()
    if session.get_state(key) is None:
        session.set_state(key, make())
    return session.get_state(key)


def report_seam() -> _upstream.Seam:
    """Every result of the current trial passes through it, with its checkpoint."""
    return _upstream.Seam(tune_session(), "report")


def working_folder() -> str:
    """The current trial's. `get_trial_dir` gives another in an actor's first trial."""
    return str(tune_session().storage.trial_working_directory)


def next_checkpoint_path() -> tuple[str, Any]:
    """The path to which Tune will copy the current trial's next checkpoint, and its filesystem."""
    storage = copy.copy(tune_session().storage)
    storage._update_checkpoint_index({})
    return storage.checkpoint_fs_path, storage.storage_filesystem


def waits_for_tune(thread_id: int) -> bool:
    """Whether that thread is inside `tune.report`, where Tune may leave it for as long as it likes."""
    frame = sys._current_frames().get(thread_id)
    return frame is not None and is_in_a_report(traceback.walk_stack(frame))


def is_a_stop(exit: SystemExit) -> bool:
    """Whether it is Tune's way to stop a trial, and not the program's own `sys.exit`."""
    return is_in_a_report(traceback.walk_tb(exit.__traceback__))


def is_in_a_report(frames: Iterator[tuple[FrameType, int]]) -> bool:
    return any(
        frame.f_globals.get("__name__") == SESSION_MODULE and frame.f_code.co_name == "report" for frame, _ in frames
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
    return not internal_kv._internal_kv_put(key, b"1", overwrite=False, namespace=_NAMESPACE)


def post(key: str, text: str | None) -> None:
    """For any process of the cluster to read. None takes it down."""
    if text is None:
        internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
    else:
        internal_kv._internal_kv_put(key, text, namespace=_NAMESPACE)


def read(key: str) -> str:
    return (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) or b"").decode()


def posts_under(prefix: str) -> dict[str, str]:
    """By the rest of their keys."""
    keys = internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE)
    found = internal_kv.internal_kv_get_gcs_client().internal_kv_multi_get(keys, _NAMESPACE.encode()) if keys else {}
    return {key.decode().removeprefix(prefix): text.decode() for key, text in found.items() if text}


Resources = dict[str, float]


def supply_and_demand(node_id: str) -> tuple[Resources, Resources, list[tuple[Resources, int]]]:
    """What the node has, what is free there, and the `waiting_requests`."""
    cluster = state_of_the_cluster()
    total = next((dict(each.total_resources) for each in cluster.node_states if each.node_id.hex() == node_id), {})
    return total, state.available_resources_per_node().get(node_id, {}), waiting_in(cluster)


def waiting_requests() -> list[tuple[Resources, int]]:
    """Each request of the cluster that waits, and how many there are of it."""
    return waiting_in(state_of_the_cluster())


def state_of_the_cluster() -> Any:
    from ray.autoscaler.v2.sdk import get_cluster_resource_state  # slow to import

    return get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())


def waiting_in(cluster: Any) -> list[tuple[Resources, int]]:
    waiting = [(dict(each.request.resources_bundle), each.count) for each in cluster.pending_resource_requests]
    for group in cluster.pending_gang_resource_requests:
        waiting += [(dict(bundle.resources_bundle), 1) for bundle in group.requests]
    return [each for each in waiting if _LOAN not in each[0].items()]


def here_and_now(resources: Mapping[str, float]) -> dict[str, Any]:
    """The options of an actor that gets those on this node at once, or else dies and keeps nobody waiting."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False, _fail_on_unavailable=True)
    amounts = {"num_cpus": resources["CPU"], "num_gpus": resources.get("GPU", 0), _LOAN[0]: _LOAN[1]}
    return amounts | {"scheduling_strategy": here, "max_restarts": 0}


@contextmanager
def starting_on_loopback() -> Iterator[None]:
    """Ray reads its switch for that on import, and otherwise swaps 127.0.0.1 for the machine's outer address."""
    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
