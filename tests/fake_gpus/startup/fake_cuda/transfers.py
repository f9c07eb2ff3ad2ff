"""Calls that name the place where their result goes: `.to()` and its relatives, `device=` and pinning."""

import torch

from . import cards, journal, memory

HOST = torch.device("cpu")
MAY_RETURN_THEIR_INPUT = {"to", "as_tensor", "asarray"}


def parse(device):
    # A bare number means the accelerator, which the C++ side of a CPU build does not have.
    return torch.device(f"cuda:{device}" if isinstance(device, int) else device)


def place_of(tensor):
    if card := memory.card_of(tensor):
        return card.device
    return torch.device("meta") if tensor.is_meta else HOST


def produce(function, args, kwargs):
    """Run a call that has `device=` on the host, then file its result under that device."""
    target = parse(kwargs["device"])
    card = cards.get(target.index).open(function.__name__) if target.type == "cuda" else None
    result = function(*args, **{**kwargs, "device": HOST if card else target})
    if target.type == "meta":
        return result
    if function.__name__ in MAY_RETURN_THEIR_INPUT and memory.card_of(result) is not card:
        result = result.clone()  # between real devices there is always a copy
    if card:
        for tensor in memory.tensors_in(result):
            memory.settle(memory.backing(tensor), card)
    return result


def to(tensor, *args, **kwargs):
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        tensor = tensor.data
    slots = ["device", "dtype", "non_blocking", "copy"]
    if args and isinstance(args[0], torch.dtype):
        slots.remove("device")
    elif args and isinstance(args[0], torch.Tensor):
        args = (place_of(args[0]), args[0].dtype, *args[1:])
    kwargs.update(zip(slots, args, strict=False))
    if kwargs.get("device") is None:
        kwargs["device"] = place_of(tensor)
    return produce(torch._C.TensorBase.to, [tensor], kwargs)


def cuda(tensor, device=None, non_blocking=False, **kwargs):
    return to(tensor, device="cuda" if device is None else device, **kwargs)


def cpu(tensor, **kwargs):
    return to(tensor, device=HOST, **kwargs)


def is_pinned(tensor, device=None):
    return getattr(memory.backing(tensor), "fake_pinned", False)


def pin_memory(tensor, device=None):
    if card := memory.card_of(tensor):
        journal.fail(RuntimeError(f"cannot pin a tensor on {card.device}: only dense CPU tensors can be pinned"))
    torch.cuda._lazy_init()
    if not cards.with_context():  # the host allocator borrows a context when the process has one
        cards.get().open("pin_memory")
    copy = tensor.clone()
    memory.backing(copy).fake_pinned = True
    return copy


METHODS = {method.__name__: method for method in (to, cuda, cpu, is_pinned, pin_memory)} | {"type_as": to}
