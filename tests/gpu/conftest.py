"""`make test-gpu`: two ranks on as many cards as there are, and a table of what came out.

NCCL refuses two ranks on one card unless their `NCCL_HOSTID` differs. So with a single card there are two raylets that
each claim it, and this process, which is rank 0 outside trials, has a third id.
"""

import logging
import os
import platform

import lightning
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

from lightning_tune_dp._ranks.process import cards
from tests.gpu.ranks import ONE_CARD


@pytest.fixture(scope="session", autouse=True)
def two_ranks():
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


def pytest_terminal_summary(terminalreporter):
    found = cards.survey()
    kind = "simulated " if "FAKE_GPUS_LOG" in os.environ else ""
    lines = [
        f"{torch.cuda.device_count()} x {kind}{', '.join(sorted({card.name for card in found}))}; "
        f"two ranks on {'one card' if ONE_CARD else 'two cards'}",
        f"torch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version())) if found else 'none'}, "
        f"lightning {lightning.__version__}, ray {ray.__version__}, Python {platform.python_version()}",
        "",
        "| Test | Result | Seconds | Measured |",
        "|---|---|---|---|",
    ]
    reports = [
        each for outcome in ("passed", "failed", "error", "skipped") for each in terminalreporter.getreports(outcome)
    ]
    for report in sorted(reports, key=lambda each: getattr(each, "start", 0)):
        name = report.nodeid.partition("::test_")[2].replace("_", " ")
        measured = "; ".join(f"{what}: {value}" for what, value in getattr(report, "user_properties", ()))
        lines.append(f"| {name} | {report.outcome} | {getattr(report, 'duration', 0):.0f} | {measured} |")
    terminalreporter.section("GPU tests")
    terminalreporter.line("\n".join(lines))
