"""Tracebacks and stacks that begin with the user's own code."""

import traceback
from collections.abc import Sequence

from lightning_tune_dp._ranks.process.ownership import PYTHON, is_installed, library_of

_FRAMEWORKS = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "ray", "torch"}
_MOST_FRAMES = 12


def _is_a_library_of_models(frame: traceback.FrameSummary) -> bool:
    """With darts and its like, or a user's installed package, the model's code is installed too."""
    return library_of(frame.filename) not in {*_FRAMEWORKS, "lightning_tune_dp", PYTHON}


def _from_the_users_code(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Without the frames that lead to it: ours, Lightning's, and the user's own call of the Trainer."""
    last_call = max((index for index, frame in enumerate(frames) if frame.name == "launch"), default=0)
    inside = frames[last_call:]
    own = [index for index, frame in enumerate(inside) if not is_installed(frame.filename)]
    own = own or [index for index, frame in enumerate(inside) if _is_a_library_of_models(frame)]
    return list(inside[own[0] :] if own else inside[-_MOST_FRAMES:])


def of_stack(frames: Sequence[traceback.FrameSummary]) -> str:
    return "".join(traceback.format_list(_from_the_users_code(frames))).rstrip()


def of_error(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack = traceback.StackSummary.from_list(_from_the_users_code(summary.stack))
    return "".join(summary.format()).rstrip()


def users_line(error: BaseException) -> str:
    """ ", at train.py:12 in training_step" for the last of the user's own frames, if there is one."""
    frames = _from_the_users_code(traceback.extract_tb(error.__traceback__))
    own = [frame for frame in frames if not is_installed(frame.filename)]
    return f", at {own[-1].filename}:{own[-1].lineno} in {own[-1].name}" if own else ""
