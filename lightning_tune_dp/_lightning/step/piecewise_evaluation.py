"""An evaluation batch in pieces. They all run on the batch's rank, which needs no other if they must be smaller."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_tune_dp._lightning.data.batch_pieces import samples_in
from lightning_tune_dp._lightning.data.piece_size import WHOLE
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.step import shortage
from lightning_tune_dp._lightning.step.outputs import Apart
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.piece_hooks import WHAT_CAN_BE_JOINED
from lightning_tune_dp._lightning.step.piece_runs import APART, PieceRuns
from lightning_tune_dp._ranks.process.randomness import CPU
from lightning_tune_dp._upstream import Seam, replaced


def run_batch(
    parts: Parts, reach: Reach, run: Callable[..., None], fetched: Any, position: int, index: int, iterator: Any
) -> None:
    runs, stage = PieceRuns(parts, reach, fetched, (index, position)), reach.stage
    with ExitStack() as stack:
        stack.enter_context(runs.noise("hooks", runs.cut.pieces[0]))
        stack.enter_context(replaced(parts.logged, "slice", (samples_in(fetched), 1.0)))
        stack.enter_context(Seam(parts.trainer.strategy, f"{stage}_step").wrapped(partial(_step, parts, stage, runs)))
        run(stack.enter_context(runs.in_lightnings_hands()), position, index, iterator)


def _step(parts: Parts, stage: str, runs: PieceRuns, step: Callable[..., Any], _: Any, *args: Any) -> Any:
    assert parts.piece_size is not None
    has_collectives = parts.call.world_size > 1 and (parts.sharded or parts.hooks.in_steps(stage).is_written_for_ddp)
    smallest = WHOLE
    while True:
        record = runs.reach.record_step(None) if parts.piece_size.is_automatic and not has_collectives else None
        with closing(record) if record else nullcontext():
            try:
                for index in range(len(runs.cut.pieces)):
                    _run_piece(parts, stage, runs, index, lambda batch: step(batch, *args))
                break
            except Exception as error:
                size = shortage.smaller_size(error, parts, runs, record, training=False)
            assert record is not None
            shortage.take_back(parts, runs, record, size, training=False)
            smallest = min(size, smallest)
    if smallest != WHOLE:
        shortage.tell(parts, stage, smallest)
    runs.finish()
    outputs = runs.joined_outputs()
    if outputs is not APART or stage != "predict":
        return None if outputs is APART else outputs
    parts.notices.warn(
        "predictions apart",
        "The predictions have an entry for each piece, where one device would have one for the batch, because what "
        f"`predict_step` returns cannot be joined. {WHAT_CAN_BE_JOINED}",
    )
    return Apart(Piece(turn.output, turn.piece.samples, turn.piece.start) for turn in runs.taken)


def _run_piece(parts: Parts, stage: str, runs: PieceRuns, index: int, step: Callable[[Any], Any]) -> None:
    """A function of its own, so that no variable keeps a piece on the device."""
    with runs.take(index, 1.0) as turn:
        output = step(turn.batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if stage != "predict" and isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.is_floating_point():
            turn.loss = loss.detach()
        if stage in parts.piece_hooks.read_the_outputs:
            turn.output = output
        elif stage == "predict":
            turn.output = move_data_to_device(output, CPU)
