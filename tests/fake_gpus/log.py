"""Read back what the processes of a run did to the pretend cards. Imports no torch."""

import json
from collections import defaultdict


def events(path, kind=None):
    """Records, oldest first. `kind` is one of init, context, nccl, memory_fraction and error."""
    with open(path) as lines:
        # A run that is still going may be halfway through its last line.
        records = [json.loads(line) for line in lines if line.endswith("\n")]
    return records if kind is None else [record for record in records if record["event"] == kind]


def cards_by_pid(path):
    """For each process that opened a context, the physical cards where it did."""
    cards = defaultdict(set)
    for record in events(path, "context"):
        cards[record["pid"]].add(record["gpu"])
    return dict(cards)
