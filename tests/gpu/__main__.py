"""`make test-gpu`: the tests of this folder as a ladder, from the card alone to a search. One card is enough."""

import os
import sys
from pathlib import Path

from tests.gpu.ladder import Rung, main


def rung(name, seconds, tests, *needs):
    # Uncaptured, or what a late test has printed would end with it. conftest.py reports each result.
    options = ["-q", "--capture=no", "--no-summary", "--tb=short", "-p", "no:cacheprovider"]
    return Rung(name, seconds, [sys.executable, "-m", "pytest", *options, f"{Path(__file__).parent}/{tests}"], needs)


RUNGS = [
    rung("card", 45, "test_machine.py::test_a_card_computes"),
    rung("plain", 45, "test_machine.py::test_a_plain_trainer_fits", "card"),
    rung("ray", 45, "test_machine.py::test_an_actor_of_ray_gets_a_card", "card"),
    rung("gloo", 40, "test_machine.py::test_two_processes_add_up[gloo]", "card"),
    rung("nccl", 45, "test_machine.py::test_two_processes_add_up[nccl]", "card"),
    rung("one_rank", 45, "test_first_fits.py::test_one_rank", "card"),
    rung("two_ranks", 70, "test_first_fits.py::test_two_ranks", "one_rank", "ray", "nccl"),
    rung("ways", 120, "test_ways.py", "two_ranks"),
    rung("networks", 200, "test_networks.py", "two_ranks"),
    rung("pieces", 90, "test_pieces.py", "two_ranks"),
    rung("answers", 100, "test_answers.py", "two_ranks"),
    rung("searches", 240, "test_searches.py", "two_ranks"),
    rung("steps", 150, "test_steps.py", "two_ranks"),
    rung("faults", 180, "test_faults.py", "two_ranks"),
    rung("compile", 120, "test_compile.py", "two_ranks"),
    rung("packing", 200, "test_packing.py", "one_rank", "ray"),
]

if __name__ == "__main__":
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # without it, NCCL's errors do not give their cause
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # each rung would import them all, and needs none
    sys.exit(main(RUNGS, seconds=15 * 60))
