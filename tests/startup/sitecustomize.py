"""Python runs this in every process that the tests start."""

import os

import lean_imports  # noqa: F401

if "TEST_ONE_CARD" in os.environ:
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL refuses two ranks of one host on one card
