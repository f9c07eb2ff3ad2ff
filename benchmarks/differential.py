"""`make soak`: random programs on 2 to 4 ranks against a plain Trainer. Fails if any gives another answer."""

import argparse
import logging
import sys

import ray

from benchmarks import job
from tests import differential


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    job.hush()
    logging.getLogger("lightning_tune_dp").setLevel(logging.INFO)
    logging.getLogger().addHandler(logging.NullHandler())  # the check reads our lines, so they need no printing
    different = 0
    for seed in range(options.first_seed, options.first_seed + options.draws):
        try:
            differential.check(seed)
        except Exception as error:
            different += 1
            print(f"Seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{different} of {options.draws} programs differed from one device")
    sys.exit(different > 0)


if __name__ == "__main__":
    main()
