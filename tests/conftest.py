import gc
import importlib
import logging
import os

import pytest
import torch

from tests import loopback
from tests.startup import lean_imports

loopback.confine()
os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(lean_imports.__file__)
os.environ["RAY_DEDUP_LOGS"] = "0"
os.environ["RAY_num_prestart_python_workers"] = "0"  # noqa: SIM112 (one for each logical CPU would take long)

SIMULATED = "FAKE_GPUS_LOG" in os.environ
collect_ignore = ["gpu", *(["unit", "integration", "libraries"] if SIMULATED else ["simulated"])]  # unless named


def pytest_collection_modifyitems(items):
    """Tests that start a Ray of their own go last, so that the shared one and its warm ranks start only once."""
    items.sort(key=lambda item: "no_cluster" in item.fixturenames)


def pytest_collection_finish():
    """Each try that runs out of memory collects the garbage, and would walk all the libraries of all tests."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_process(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and must leave no process group and no variable of a rank behind."""
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} & set(os.environ)
    assert not torch.distributed.is_initialized()


@pytest.fixture
def cluster():
    import ray

    if not ray.is_initialized():
        ray.init(num_cpus=32 if SIMULATED else 8, include_dashboard=False, logging_level=logging.WARNING)


@pytest.fixture
def no_cluster():
    import ray

    ray.shutdown()
    yield
    ray.shutdown()


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)
