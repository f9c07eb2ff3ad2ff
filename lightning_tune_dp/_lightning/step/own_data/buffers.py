"""After each training step all ranks get rank 0's buffers, as under DDP, and note on the device which had differed.

BatchNorm's are left out. Training does not read them, so it is enough that they agree in evaluation.
"""

import torch
import torch.distributed as dist
from torch import nn

from lightning_tune_dp._lightning.step.drift import is_ordinary
from lightning_tune_dp._ranks.internals import torch_internals

_Layout = tuple[tuple[str, int], ...]
"""The names and byte sizes of buffers that travel together."""


class Buffers:
    def __init__(self, module: nn.Module, *, shared: bool) -> None:
        ignored = torch_internals.ignored_by_ddp(module)
        self._slots = {
            f"model.{name}": (layer, name.rpartition(".")[2])
            for prefix, layer in (module.named_modules() if shared else ())
            if not torch_internals.is_batch_norm(layer)
            for name, _ in layer.named_buffers(prefix, recurse=False)
            if name not in ignored
        }
        self._differences: dict[_Layout, torch.Tensor] = {}
        self._differing: set[str] = set()

    def _current(self) -> dict[str, torch.Tensor]:
        found = {name: getattr(layer, attribute, None) for name, (layer, attribute) in self._slots.items()}
        return {
            name: each
            for name, each in found.items()
            if each is not None and is_ordinary(each) and each.numel() and 0 not in each.stride()
        }

    def sizes(self) -> list[int]:
        """A cache may grow on one rank alone. Then the buffers cannot travel together."""
        return [each.nbytes for each in self._current().values()]

    @torch.no_grad()
    def follow_rank_0(self) -> None:
        groups: dict[object, dict[str, torch.Tensor]] = {}
        for name, buffer in self._current().items():
            groups.setdefault((buffer.device, buffer.dtype), {})[name] = buffer
        for group in groups.values():
            own = torch.cat([each.reshape(-1) for each in group.values()])
            right = own.clone() if dist.get_rank() else own
            dist.broadcast(right.view(torch.uint8), src=0)
            if right is own:
                continue
            for buffer, values in zip(
                group.values(), right.split([each.numel() for each in group.values()]), strict=True
            ):
                buffer.data.copy_(values.view(buffer.shape))
            layout = tuple((name, each.nbytes) for name, each in group.items())
            if layout not in self._differences and len(self._differences) >= len(groups):
                self.differing()
            differs = own.view(torch.uint8) != right.view(torch.uint8)
            self._differences[layout] = differs.logical_or_(self._differences.get(layout, differs))

    def differing(self) -> list[str]:
        """Those in which this rank's steps have left something else than rank 0's."""
        for layout, differs in self._differences.items():
            parts = differs.cpu().split([size for _, size in layout])
            self._differing |= {name for (name, _), part in zip(layout, parts, strict=True) if part.any()}
        self._differences.clear()
        return sorted(self._differing)
