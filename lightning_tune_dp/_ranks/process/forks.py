"""The processes that the user's code forks from one of Ray's, such as a pool's or a loader's workers."""

import ctypes
import os
import signal
import threading
from functools import cache, partial

_PR_SET_PDEATHSIG = 1


@cache
def let_sigterm_end_them() -> None:
    """They would inherit Ray's handler, whose `SystemExit` may be swallowed. A `Pool` then waits for them for ever."""
    of_ray, mask = signal.getsignal(signal.SIGTERM), partial(signal.pthread_sigmask, mask=[signal.SIGTERM])

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is of_ray:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        mask(signal.SIG_UNBLOCK)

    os.register_at_fork(
        before=partial(mask, signal.SIG_BLOCK),
        after_in_parent=partial(mask, signal.SIG_UNBLOCK),
        after_in_child=in_child,
    )


def end_them_with_this_process() -> None:
    """Loader workers inherit gloo's sockets. Until they too are gone, nobody notices that their rank was killed."""
    prctl = ctypes.CDLL(None).prctl
    main_thread = threading.get_ident()

    def in_child() -> None:
        if threading.get_ident() == main_thread:  # the signal comes when the forking thread ends
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    os.register_at_fork(after_in_child=in_child)
