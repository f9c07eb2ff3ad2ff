"""From what the trials of `check` saw to what is wrong, and the likely cure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_tune_dp._log import count

_TOLERANCE = 1e-9
_CURES = {
    "same card": "Set CUDA_DEVICE_ORDER=PCI_BUS_ID before Ray starts, and give Ray no more GPUs than there are.",
    "out of memory": "Other processes fill a card: see `nvidia-smi`. In a search, `gpu_memory_gb` avoids such cards.",
    "NCCL": "Run again with NCCL_DEBUG=INFO. On some mainboards NCCL_P2P_DISABLE=1 helps. In Docker, try a larger "
    "/dev/shm.",
    "no kernel image": "This build of torch does not support these cards. pytorch.org lists builds for other "
    "CUDA versions.",
    "No module named": "Install the same packages on every node.",
    "invalid device ordinal": "Ray was given more GPUs than the node has: see `ray start --num-gpus`.",
}


@dataclass(frozen=True)
class RankObservation:
    node: str
    card: str
    uuid: str | None
    sums: dict[str, float]
    """For each kind of device, a 1 from every rank added up there."""


@dataclass(frozen=True)
class Observation:
    met_the_others: bool
    ranks: list[RankObservation]
    difference_from_one_device: float


@dataclass(frozen=True)
class Finding:
    check: str
    seen: str
    problem: str = ""


def judge(outcomes: Sequence[Observation | str], trials: int, gpus: int) -> list[Finding]:
    seen = [outcome for outcome in outcomes if isinstance(outcome, Observation)]
    errors = [outcome.strip() for outcome in outcomes if isinstance(outcome, str)]
    found = [_finished(len(seen), trials, errors)]
    if not seen:
        return found
    met = sum(trial.met_the_others for trial in seen)
    cure = "Something else holds Ray's resources, or the trials are slow to start: see `ray status`."
    found.append(
        Finding("trials run side by side", f"{met} ran at the same time as all others", cure if met < len(seen) else "")
    )
    if gpus:
        found += _cards(seen, gpus)
    for kind in ("cpu", "cuda") if gpus else ("cpu",):
        right = sum(all(rank.sums.get(kind) == len(trial.ranks) for rank in trial.ranks) for trial in seen)
        cure = "The sum over the ranks was wrong or missing. " + (
            _CURES["NCCL"] if kind == "cuda" else "Check torch's gloo build."
        )
        found.append(
            Finding(f"{kind.upper()} tensors reduce", f"in {right} of {len(seen)}", cure if right < len(seen) else "")
        )
    differences = [trial.difference_from_one_device for trial in seen]
    cure = (
        ""
        if all(each <= _TOLERANCE for each in differences)
        else f"Gradients are not averaged correctly. {_CURES['NCCL']}"
    )
    return [*found, Finding("split batches match one device", f"weights differ by {max(differences):.0e}", cure)]


def _finished(finished: int, trials: int, errors: list[str]) -> Finding:
    problem = ""
    if errors:
        cure = next((cure for sign, cure in _CURES.items() if sign in errors[0]), "See docs/troubleshooting.md.")
        problem = f"{errors[0]}\n{cure}"
    elif finished < trials:
        problem = (
            f"The other trials hung or never started. See `ray status`, or pass a longer --timeout. {_CURES['NCCL']}"
        )
    return Finding("trials finish", f"{finished} of {trials}", problem)


def _cards(seen: Sequence[Observation], gpus: int) -> list[Finding]:
    ranks = [rank for trial in seen for rank in trial.ranks]
    uses = Counter(rank.uuid for rank in ranks if rank.uuid)
    problem = ""
    if any(rank.uuid is None for rank in ranks):
        problem = "Ranks ran on the CPU, because torch cannot use the GPUs. Install a CUDA build that fits the driver."
    elif shared := sorted({f"{rank.card} of {rank.node}" for rank in ranks if rank.uuid and uses[rank.uuid] > 1}):
        problem = f"Several ranks are on {', '.join(shared)}. {_CURES['same card']}"
    layout = " ".join("+".join(rank.card for rank in trial.ranks) for trial in seen)
    idle = f"{count(gpus - len(uses), 'card')} had no rank. See the other failures, and `ray status`."
    return [
        Finding("each rank has its own card", layout, problem),
        Finding("every card is used", f"{len(uses)} of {gpus}", idle if len(uses) < gpus else ""),
    ]


def table(found: Sequence[Finding]) -> str:
    width = max(len(finding.check) for finding in found)
    lines = [f"{'FAILED' if each.problem else 'ok':<6}  {each.check:<{width}}  {each.seen}" for each in found]
    problems = [f"\n{each.check}: {each.problem}" for each in found if each.problem]
    return "\n".join(["", *lines, *(problems or ["\nAll checks passed."])])
