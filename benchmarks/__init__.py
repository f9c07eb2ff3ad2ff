"""Benchmarks. Importing this package keeps their Ray on this machine."""

import sys

from tests import loopback

if "ray" not in sys.modules:  # Ray's workers import it too, and are already confined
    loopback.confine()
