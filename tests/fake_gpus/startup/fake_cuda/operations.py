"""Intercept each torch call, to check the devices of its operands and to pass their card on to its results."""

import torch
from torch import overrides
from torch.utils._device import DeviceContext, _device_constructors

from . import cards, journal, memory, transfers

QUERIES = {"is_cuda": True, "is_cpu": False}
# Real torch lets these mix devices: the other operands are sources, indices, lengths or templates for a shape.
LED_BY_FIRST_OPERAND = {
    *("copy_", "_foreach_copy_", "set_", "data=", "_has_compatible_shallow_copy_type", "new_tensor"),
    *("__getitem__", "__setitem__", "index_put", "index_put_", "tensor_split"),
    *("expand_as", "reshape_as", "resize_as_", "view_as", "is_same_size", "is_set_to"),
    *("ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"),
}
RETURN_HOST_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence"}
TAKE_HOST_BATCH_SIZES = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
AUTOGRAD_ENTRIES = (torch.autograd.backward, torch.autograd.grad, torch.Tensor.backward)


def during_backward():
    """Autograd and DDP's reducer create tensors out of our sight, so a device check there would cry wolf."""
    return torch._C._current_graph_task_id() >= 0


def _name_of(function):
    """A property goes by its own name, with "=" after it for an assignment."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    if name == "__set__":
        return getattr(function.__self__, "__name__", "") + "="
    return name


def _default_device():
    """torch keeps `with torch.device(...)` below us on the stack, so it would add its device too late."""
    contexts = (mode for mode in overrides._get_current_function_mode_stack() if isinstance(mode, DeviceContext))
    return next((context.device for context in contexts), None)


def _require_one_device(name, operands):
    """Most operations may read a host scalar."""
    in_place = name.endswith("_") and not name.startswith("__")
    places = set()
    for position, tensor in enumerate(operands):
        storage = memory.backing(tensor)
        if card := memory.holder(storage):
            places.add(str(card.device))
        elif storage is not None and (tensor.dim() > 0 or name == "stack" or (in_place and position == 0)):
            places.add("cpu")
    if len(places) > 1 and not during_backward():
        listed = ", ".join(sorted(places))
        journal.fail(RuntimeError(f"Expected all tensors to be on the same device, but {name} got {listed}"))


def _working_card(name, operands):
    """The card that a call runs on, once its operands have passed the check. None is the host."""
    if name in LED_BY_FIRST_OPERAND and operands:
        card = memory.card_of(operands[0])
        if card is None and name == "__getitem__":  # host indices suit a card's tensor, but not the reverse
            _require_one_device(name, [tensor for tensor in operands if tensor.dim() > 0])
        return card
    if name in TAKE_HOST_BATCH_SIZES:
        operands = [tensor for tensor in operands if tensor.dtype != torch.int64]
    card = next(filter(None, map(memory.card_of, operands)), None)
    if card and len(operands) > 1 and name not in ("backward", "grad"):
        _require_one_device(name, operands)
    return card


class CardTracker(overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = _name_of(func), {**(kwargs or {})}
        on_tensor = bool(args) and isinstance(args[0], torch.Tensor)
        if on_tensor and name in transfers.METHODS:
            return transfers.METHODS[name](*args, **kwargs)
        if func is torch.device or func is torch._C._nn._parse_to:  # they read a device and make no tensor
            if args and type(args[0]) is int:
                args = (transfers.parse(args[0]), *args[1:])
            return func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            return transfers.pin_memory(func(*args, **{**kwargs, "pin_memory": False}))

        constructs = func in _device_constructors()
        if constructs and kwargs.get("device") is None and (default := _default_device()):
            kwargs["device"] = default
        if kwargs.get("device") is not None:
            return transfers.produce(func, args, kwargs)
        if constructs and not (on_tensor and name in ("tensor", "as_tensor", "asarray")):
            return func(*args, **kwargs)  # torch.tensor([loss]) is a host tensor wherever loss lives

        operands = memory.tensors_in(args, *kwargs.values())
        card = _working_card(name, operands)
        if card is None:
            return func(*args, **kwargs)
        if name in QUERIES:
            return QUERIES[name]
        if name in ("device", "get_device"):
            return card.device if name == "device" else card.ordinal
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            text = f"can't convert {card.device} device type tensor to numpy. Use Tensor.cpu() to copy it first."
            journal.fail(TypeError(text))

        if func in AUTOGRAD_ENTRIES:
            with self:  # torch suspends a mode while it handles a call, but hooks run inside this one and need it
                result = overrides.redispatch_function(func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self._adopt(result[0] if name in RETURN_HOST_LENGTHS else result, operands, card)
        if name in ("cross_entropy", "nll_loss") and hasattr(result.grad_fn, "_saved_total_weight"):
            self._adopt(result.grad_fn._saved_total_weight, operands, card)  # a second result, which only autograd has
        return result

    @staticmethod
    def _adopt(result, operands, card):
        if results := memory.tensors_in(result):
            existing = [memory.backing(tensor) for tensor in operands]
            for storage in map(memory.backing, results):
                if all(storage is not other for other in existing):
                    if cards.inherited_by_fork():
                        journal.fail(RuntimeError("CUDA error: initialization error (in a forked process)"))
                    memory.settle(storage, card)
