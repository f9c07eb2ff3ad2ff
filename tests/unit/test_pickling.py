import threading
import traceback

import numpy as np
import pytest
import torch

from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.transport import pickling

CPU = pickling.Receiver(torch.device("cpu"))


def test_views_share_one_storage():
    base = torch.arange(100_000.0)
    data = pickling.dumps([base[:1], base[1:2], base.view(torch.int32)])
    first, second, integers = pickling.loads(data, CPU)
    assert len(data) < 1.1 * base.nbytes
    integers[:2] = 0
    assert (first.item(), second.item()) == (0, 0)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.empty(0, 3),
        torch.ones(3, 2, dtype=torch.bfloat16).T,
        torch.eye(3).to_sparse(),
        torch.ones(2, dtype=torch.uint16),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
def test_kinds_of_tensor(tensor):
    copy = pickling.loads(pickling.dumps(tensor), CPU)
    assert type(copy) is type(tensor)
    torch.testing.assert_close(copy, tensor)


def test_a_memory_mapped_file_is_opened_again_on_the_same_machine(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(100_000))
    with open(tmp_path / "sent", "wb") as file:
        pickling.Pickler(file, same_machine=True).dump(np.load(tmp_path / "data.npy", mmap_mode="r"))
    assert (tmp_path / "sent").stat().st_size < 1000
    assert pickling.loads((tmp_path / "sent").read_bytes(), CPU)[-1] == 99_999


class HoldsALockError(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "error",
    [KeyError("name"), FileNotFoundError(2, "gone", "file"), HoldsALockError(), ImportError("no"), ValueError()],
)
def test_an_exception_crosses_with_its_type_and_says_where_it_came_from(error):
    rebuilt = errors.Failure.of(error, []).rebuild("rank 2", [])
    assert type(rebuilt) is type(error)
    assert str(rebuilt).startswith(str(error))
    assert "Raised on rank 2" in "".join(traceback.format_exception(rebuilt))
