"""Tensors that are small views of a large storage, of which a pickle would hold all."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch

_SMALLEST_WORTH_IT = 2**20


def key_of(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Views:
    """All that one pickle has of each large storage."""

    def __init__(self) -> None:
        self._by_storage: defaultdict[Hashable, dict[Hashable, torch.Tensor]] = defaultdict(dict)
        self._kept_whole: set[Hashable] = set()

    def note(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()).nbytes() >= _SMALLEST_WORTH_IT and tensor.numel():
            self._by_storage[tensor.device, storage.data_ptr()][key_of(tensor)] = tensor
            is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
            if is_special or vars(tensor) or type(tensor) is not torch.Tensor:
                self._kept_whole.add((tensor.device, storage.data_ptr()))

    def cut_out(self, sent: set[Hashable]) -> dict[Hashable, torch.Tensor]:
        """Copies to send in their place, where that halves a storage that was `sent`. Those that overlap still do."""
        copies: dict[Hashable, torch.Tensor] = {}
        for storage in (self._by_storage.keys() & sent) - self._kept_whole:
            runs = list(_overlapping(list(self._by_storage[storage].values())))
            needed = sum(run[0].nbytes if len(run) == 1 else _end(run) - _start(run) for run in runs)
            if 2 * needed < runs[0][0].untyped_storage().nbytes():
                for run in runs:
                    copies.update(zip(map(key_of, run), _copy(run), strict=True))
        return copies


def _start(run: Sequence[torch.Tensor]) -> int:
    return min(int(each.storage_offset()) * each.element_size() for each in run)


def _end(run: Sequence[torch.Tensor]) -> int:
    def last(tensor: torch.Tensor) -> int:
        reaches = ((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return int(tensor.storage_offset()) + sum(reaches)

    return max((last(each) + 1) * each.element_size() for each in run)


def _overlapping(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    run: list[torch.Tensor] = []
    end = 0
    for tensor in sorted(tensors, key=lambda each: _start([each])):
        if run and _start([tensor]) >= end:
            yield run
            run = []
        run.append(tensor)
        end = max(end, _end([tensor]))
    yield run


def _copy(run: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(run) == 1:
        return [run[0].clone()]
    start, device = _start(run) // 16 * 16, run[0].device
    everything = torch.empty(0, dtype=torch.uint8, device=device).set_(run[0].untyped_storage())
    storage = everything[start : _end(run)].clone().untyped_storage()
    offsets = ((_start([each]) - start) // each.element_size() for each in run)
    return [
        each.new_empty(0).set_(storage, at, each.shape, each.stride()) for each, at in zip(run, offsets, strict=True)
    ]
