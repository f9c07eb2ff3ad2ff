"""Hooks that act outside their process and know nothing of ranks. On several, each would write or remove the file.

A write cannot be taken back, and may first come in the last epoch. So this goes by what a hook's code mentions, and a
hook that is wrongly named here costs only speed.
"""

import re
import traceback
from collections.abc import Callable, Iterator

from lightning_tune_dp._lightning.effects import hooks
from lightning_tune_dp._lightning.effects.user_code import Reading, is_for_rank_zero
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._ranks.failures import errors

_DURING_A_FIT = re.compile(r"on_(train_(batch|epoch|end)|validation|save|fit_end|before|after).*|teardown")
_WRITES = re.compile(
    r"save(z|z_compressed|txt|fig|_image|_pretrained|_file|_model)?|to_(csv|json|parquet|pickle|excel|onnx)"
    r"|write_(text|bytes)|im(write|save)|unlink|rmtree|shutil|joblib|subprocess"
)
_TO_APPEND = {"a", "ab", "at", "a+"}
_ONLY_TOGETHER = {"open": {"w", "wb", "wt", "w+", "x", *_TO_APPEND}, "os": {"remove", "rename", "mkdir"}}
_NO_OPEN_FILE = {"open", "stdout", "stderr"}


def _writes(code: Reading) -> bool:
    are_together = (name in code.names and code.names & others for name, others in _ONLY_TOGETHER.items())
    return any(are_together) or any(map(_WRITES.fullmatch, code.names))


def _knows_its_process(code: Reading) -> bool:
    return code.asks_for_ranks or code.asks_for_its_rank or "getpid" in code.names


def add_to_a_file(code: Reading) -> bool:
    """Of an evaluation's batches. Ranks would add their rows out of order, or write over each other's."""
    writes = code.names & {"write", "writelines", "writerow", "writerows"} or code.names >= {"print", "file"}
    writes_on = writes and code.names.isdisjoint(_NO_OPEN_FILE)
    appends = code.names & {"open", "to_csv"} and code.names & _TO_APPEND
    return bool(writes_on or appends) and not (_knows_its_process(code) or code.gathers)


def during_a_fit(trainer: Trainer, read: hooks.Hooks) -> Iterator[tuple[object, str, Reading]]:
    names = list(filter(_DURING_A_FIT.fullmatch, hooks.after_the_set_up(namespace_of(trainer))))
    for owner, name, hook in hooks.of(trainer, [*names, "validation_step"]):
        yield owner, name, read.read_one(owner, hook)


def first_among(trainer: Trainer, read: hooks.Hooks, does: Callable[[Reading], bool] = _writes) -> str:
    """The name of one that a fit which has begun may still run, and that `does` it on every rank. Or ""."""
    for owner, name, code in during_a_fit(trainer, read):
        knows_of_ranks = _knows_its_process(code) or code.tells_rank_0_apart or "world_size" in code.names
        if does(code) and not (knows_of_ranks or is_for_rank_zero(getattr(type(owner), name))):
            return f"{type(owner).__name__}.{name}"
    return ""


def explain(error: Exception, trainer: Trainer) -> None:
    if isinstance(error, FileExistsError | FileNotFoundError | EOFError):
        running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        found = hooks.of(trainer, ["setup", *hooks.after_the_set_up(namespace_of(trainer))])
        if name := next((name for _, name, hook in found if hook.__code__ in running), None):
            errors.append(
                error,
                f"Every rank runs `{name}`. If it changes this file, put that under `if trainer.is_global_zero`.",
            )
