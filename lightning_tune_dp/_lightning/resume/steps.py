"""What a checkpoint keeps of the steps: their plan, their pieces' size and seed, and an epoch's logged sums."""

from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.step import rank_run


def state_of(trainer: Trainer) -> dict[str, Any]:
    if (run := rank_run.of(trainer)) is None:
        return {}
    parts = run.parts
    sizes = dict(parts.piece_size.found) if parts.piece_size else {}
    return {"sizes": sizes, "seed": parts.noise.seed, "plan": parts.plans["train"].state()}


def resume(trainer: Trainer, state: dict[str, Any], *, is_own: bool) -> None:
    """A trial that starts from another's checkpoint, as under PBT, has its own random numbers and rehearsals."""
    if (run := rank_run.of(trainer)) is None:
        return
    parts = run.parts
    parts.noise.seed = state["seed"] if is_own else None
    vars(parts.plans["train"]).update(state.get("plan", {}) if is_own else {})
    if parts.piece_size:
        parts.piece_size.learn(state["sizes"])


def break_off(trainer: Trainer) -> dict[str, Any]:
    """Every rank calls this in mid-epoch. Returns what it has logged so far."""
    if (run := rank_run.of(trainer)) is None:
        return {}
    if run.parts.divides:
        run.training.break_off()
    return run.parts.logged.sums_so_far()


def recipes_for(trainer: Trainer, logged: dict[str, Any]) -> dict[str, Any]:
    return run.parts.logged.recipes_for(logged) if (run := rank_run.of(trainer)) else {}


def take_up(trainer: Trainer, ranks: list[dict[str, Any]]) -> None:
    recipes = {key: each for rank in ranks for key, each in rank.get("logged_how", {}).items()}  # since format 3
    if run := rank_run.of(trainer):
        run.parts.logged.carry_on([rank["logged"] for rank in ranks], recipes)
