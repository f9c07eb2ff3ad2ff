"""A resumed trial's function starts with the random numbers that it first had.

Without a seed it would split its data anew, and so validate its stored weights on samples that they were trained on.
"""

import base64
import pickle
import zlib

import torch

from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._tune import trial


def note_or_repeat(this: trial.Trial) -> None:
    """Just before the user's function."""
    own = base64.b64encode(zlib.compress(pickle.dumps(RandomState.capture().states, 4))).decode()
    this.first_draws = (trial.note_in(this.checkpoint) or {}).get("first_draws") or own
    if this.first_draws != own:
        RandomState(pickle.loads(zlib.decompress(base64.b64decode(this.first_draws)))).restore()
        this.repeated_seed = torch.initial_seed()


def are_only_repeated() -> bool:
    """Whether the program has set no seed of its own since. Its other generators may then have drawn anything."""
    return (this := trial.of_tune()) is not None and this.repeated_seed == torch.initial_seed()
