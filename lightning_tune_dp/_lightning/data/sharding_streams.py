"""A stream that starts with another batch on each rank either shards itself, or shuffles without a seed."""

import copy
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest

_QUESTIONS = {"get_rank", "global_rank", "local_rank", "get_node_local_rank"}
_VARIABLES = ("RANK", "LOCAL_RANK")


def shards_itself(loader: Any, call: Call) -> bool:
    """Every rank calls this. It does if it asks for its rank, or has been told it. Where that is unclear it raises."""
    source = getattr(loader, "dataset", loader)
    nodes = [node for node in walk.walk_data({"": source}) if node.is_namespace]
    settings = {
        f"{node.name}.{key}": value for node in nodes for key, value in node.content.items() if _is_a_setting(value)
    }
    is_told = {name for name, value in settings.items() if type(value) is int and value == call.rank}
    everyone = call.channel.gather((_asks_for_its_rank(loader, call), is_told, digest(settings)), "comparing streams")
    if any(asks for asks, *_ in everyone) or set.intersection(*(names for _, names, _ in everyone)):
        return True
    if len({theirs for *_, theirs in everyone}) == 1 and all(asks is not None for asks, *_ in everyone):
        return False
    raise ValueError(
        f"{type(source).__name__} yields a different first batch on each rank, and nothing shows whether it shards "
        "itself or only shuffles. If it shards itself, pass `Trainer(use_distributed_sampler=False)`. Otherwise give "
        "a seed to the generator that it shuffles with."
    )


def _is_a_setting(value: Any) -> bool:
    """As against a generator, which differs between the ranks if it has no seed."""
    is_an_array = walk.Node(value, None, "").kind is walk.Kind.ARRAY
    return is_an_array or walk.is_constant(tuple(value) if isinstance(value, list) else value)


def _asks_for_its_rank(loader: Any, call: Call) -> bool | None:
    """Starts a copy in this process, and listens. None if that fails."""
    has_asked = False

    def listen(frame: FrameType, event: str, _: Any) -> None:
        nonlocal has_asked
        if event == "call":
            is_a_variable = frame.f_globals.get("__name__") == "os" and frame.f_locals.get("key") in _VARIABLES
            has_asked |= is_a_variable or frame.f_code.co_name in _QUESTIONS

    drawn, profiler = RandomState.capture(call.device), sys.getprofile()
    with suppress(Exception):
        try:
            source = copy.copy(getattr(loader, "dataset", loader))
            sys.setprofile(listen)
            next(iter(source), None)
            return has_asked
        finally:
            sys.setprofile(profiler)
            drawn.restore(call.device)
    return has_asked or None
