"""The generator from which cuDNN draws the dropout between the layers of an RNN. torch has no interface for it.

Its state is a tensor of several MB on the card. Once the card's generator has been seeded or given a state, the next
such RNN draws a seed from that and makes the tensor anew. After that, the RNNs leave the card's generator alone.

torch shows the tensor only to the RNN's kernel. So a tiny RNN is started here, and stopped before it computes.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from lightning_tune_dp import _upstream
from lightning_tune_dp._ranks.internals.autograd_internals import TorchDispatchMode, name_of

DRAWS_A_SEED, TAKES_THE_SEED = "aten::random_", "aten::_cudnn_init_dropout_state"
_rnns: WeakSet[nn.RNNBase] = WeakSet()


def follow(layers: Iterable[nn.Module]) -> None:
    """The state is read only while one of these has dropout, since that takes as long as several small layers."""
    if torch.backends.cudnn.is_available() and not torch.version.hip:
        _rnns.update(each for each in layers if isinstance(each, nn.RNNBase))


def state_of(card: torch.device) -> bytes:
    """Empty if the next RNN will draw a seed, so that the card's generator decides all."""
    if not (_rnns and any(each.dropout for each in _rnns)):
        return b""
    before = torch.cuda.get_rng_state(card)
    if (state := state_tensor(card, may_be_new=False)) is None:
        torch.cuda.set_rng_state(before, card)  # torch has forgotten that a seed was due
        return b""
    has_drawn = any(each.dropout and each.num_layers > 1 for each in _rnns)
    return state.cpu().numpy().tobytes() if has_drawn else b"only seeded"


def set_state(card: torch.device, saved: bytes) -> None:
    """Right after that of the card's generator. Another kind of card may have a state of another size."""
    if saved and (state := state_tensor(card, may_be_new=True)) is not None and len(state) == len(saved):
        state.copy_(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def state_tensor(card: torch.device, *, may_be_new: bool) -> torch.Tensor | None:
    if not (torch.backends.cudnn.enabled and torch.backends.cudnn.is_available()):
        return None
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.autocast("cuda", enabled=False),
    ):
        hidden, stopping = torch.empty(2, 1, 1, dtype=torch.float32, device=card), _Stopping(may_be_new)
        arguments = hidden, hidden, [hidden[0]] * 4, False, 2, 0.5, True, False, False
        with suppress(_StoppedError), stopping:
            torch.rnn_tanh(*arguments)
            raise _upstream.moved("the operation `aten::_cudnn_rnn`")
    return stopping.state


class _StoppedError(Exception):
    pass


class _Stopping(TorchDispatchMode):
    def __init__(self, may_be_new: bool) -> None:
        super().__init__()
        self.state: torch.Tensor | None = None
        self._may_be_new = may_be_new

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(operation)
        if name == DRAWS_A_SEED and self._may_be_new:
            return args[0].zero_()
        if name == "aten::_cudnn_rnn":
            self.state = args[-1]
        if name in (DRAWS_A_SEED, "aten::_cudnn_rnn"):
            raise _StoppedError
        return operation(*args, **kwargs or {})
