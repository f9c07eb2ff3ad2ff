"""What TorchScript has compiled refuses to be pickled, and so travels in torch's own format.

STORED FORMAT: the pickle of a fit's changes may name `Function` and the functions here.
"""

import io
import pkgutil
import sys
from functools import cached_property
from operator import attrgetter
from typing import Any


def reduce(obj: Any) -> Any:
    """None for anything else."""
    if type(obj).__name__ == "ScriptFunction" and type(obj).__module__.startswith("torch."):
        module, _, name = obj.qualified_name.removeprefix("__torch__.").rpartition(".")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is obj:
            return pkgutil.resolve_name, (f"{module}:{name}",)
        defaults = [(each.name, each.has_default_value(), each.default_value) for each in obj.schema.arguments]
        return Function, (obj.save_to_buffer(), defaults)
    if is_a_module(obj):
        tensors = dict([*obj.named_parameters(remove_duplicate=False), *obj.named_buffers(remove_duplicate=False)])
        sys.modules["torch"].jit.save(obj, saved := io.BytesIO())
        return _module_from, (saved.getvalue(), tensors)
    return None


def is_a_module(obj: Any) -> bool:
    """Not one of a subclass of the user's, whose Python methods the format leaves out."""
    kind = type(obj)
    return kind.__name__ in ("RecursiveScriptModule", "TopLevelTracedModule") and kind.__module__.startswith("torch.")


class Function:
    """torch loads a function as a module, which would become a layer of any model that it is assigned to."""

    def __init__(self, saved: bytes, defaults: list[tuple[str, bool, Any]]) -> None:
        """The format leaves the defaults out. Each argument has its name, whether it has one, and its value."""
        self._saved, self._defaults = saved, defaults

    @cached_property
    def _loaded(self) -> Any:
        return _module_from(self._saved, {}).forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        defaults = {name: value for name, has_one, value in self._defaults[len(args) :] if has_one}
        return self._loaded(*args, **defaults | kwargs)

    def __reduce__(self) -> Any:
        return Function, (self._saved, self._defaults)


def _module_from(saved: bytes, tensors: dict[str, Any]) -> Any:
    """The tensors have come as objects, since an optimizer or the module that it was made from may hold them too."""
    import torch

    from lightning_tune_dp._ranks.internals import torch_internals

    module = torch.jit.load(io.BytesIO(saved), next((each.device for each in tensors.values()), None))
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(module) if owner else module, name, tensor)
    torch_internals.renew_lists_of_weights(module)
    return module
