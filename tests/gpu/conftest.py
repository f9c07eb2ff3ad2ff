"""Two ranks on as many cards as there are, and a line for each result.

NCCL refuses two ranks on one card unless their `NCCL_HOSTID` differs. So with a single card there are two raylets that
each claim it, and this process, which is rank 0 outside trials, has a third id.
"""

import logging
import textwrap

import pytest
import torch

from tests.gpu.ladder import tell


@pytest.fixture(scope="session")
def two_ranks():
    import ray  # here, since the lowest rungs must not depend on these imports
    from ray.cluster_utils import Cluster

    from tests.gpu.ranks import ONE_CARD

    if not torch.cuda.device_count():
        pytest.exit("torch sees no GPU. `lightning-tune-dp check` says why.", returncode=1)
    nodes = Cluster()
    with pytest.MonkeyPatch.context() as patch:
        for number in range(2 if ONE_CARD else 1):
            if ONE_CARD:
                patch.setenv("NCCL_HOSTID", f"raylet-{number}")
            nodes.add_node(num_cpus=2, num_gpus=1 if ONE_CARD else 2, include_dashboard=False)
        if ONE_CARD:
            patch.setenv("NCCL_HOSTID", "driver")
        ray.init(address=nodes.address, logging_level=logging.WARNING)
        patch.setenv("RAY_ADDRESS", nodes.address)
        yield
        ray.shutdown()
        nodes.shutdown()


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        name = report.nodeid.partition("::test_")[2].replace("_", " ")
        measured = "".join(f"; {what}: {value}" for what, value in report.user_properties)
        tell(f"{report.outcome}, {report.duration:.1f} s: {name}{measured}")
    pytest_collectreport(report)


def pytest_collectreport(report):
    if report.failed:  # pytest would keep the cause until the end, which a later test may never let it reach
        tell(textwrap.indent(report.longreprtext, "  "))
