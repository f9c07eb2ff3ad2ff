"""Keeps every Ray that tests and benchmarks start on this machine. Call it before Ray is imported.

By default Ray finds its address by routing to a public one, and asks cloud metadata addresses which provider it is on
unless ~/ray_bootstrap_config.yaml exists.
"""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def confine():
    assert "ray" not in sys.modules, "Ray reads these settings when it is imported"
    home = Path(tempfile.mkdtemp(prefix="ray-"))  # short, since Ray puts Unix sockets under it
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        RES_OPTIONS="attempts:0",  # torch's store asks DNS for the name of 127.0.0.1
        HF_HUB_OFFLINE="1",
        USE_HUB_KERNELS="0",  # on a card, transformers would download some
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    )
