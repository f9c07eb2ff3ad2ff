"""What rehearsals have shown about the steps of one stage, and when the next one is due."""

import copy
from dataclasses import dataclass, field
from typing import Any, TypedDict

from lightning_tune_dp._lightning.step.rehearsal.rules import Rule
from lightning_tune_dp._lightning.step.rehearsal.trees import Path


class Findings(TypedDict):
    rules: dict[Path, list[Rule]]
    """All that have fitted so far. The first is used, and a step in which the others disagree shows nothing."""
    divisor_for_a_sample: float
    """About how much of the loss's divisor a sample brings."""
    floor: float
    """A part's divisor that is no higher may have been clamped, and then does not add up to the batch's."""
    must_read: bool
    """Whether values on a card have to be checked on the host."""
    graph_has_one_size: bool


@dataclass
class Plan:
    """It is the same on all ranks of a team, and is made of plain values, since checkpoints hold it."""

    cause: str = ""
    """Why the step is not divided, or was not last time."""
    is_settled: bool = False
    """A rehearsal has shown that it cannot be."""
    findings: dict[str, Findings] = field(default_factory=dict)
    """By the shape of the loss."""
    signatures: list[int] = field(default_factory=list)
    """Of the steps that have followed a rehearsal."""
    sums: list[Path] = field(default_factory=list)
    """The values that have been shown to be sums, which samples that add nothing cannot show."""
    tried_paddings: list[str] = field(default_factory=list)
    """The layers whose calls have been rehearsed with parts that were padded less than the whole."""
    pads: bool = False
    """Whether the step pads to its longest sequence, whose length the parts then compare."""
    has_dropout: bool = False
    draws_as_one_device: bool = False
    """The search has chosen the ranks, so dropout that begins after the fit has grown must not depend on them."""
    runs_in_sequence: bool = False
    """Each rank runs all pieces, since the step changes state and does not fit whole."""
    largest_moves: dict[str, float] = field(default_factory=dict)
    """By the names of that state. A sum that has shrunk or cancelled out is still rounded as it was before."""
    ranks_differ: bool = False
    """In what the step computes with. Only rank 0 has what one device would, so no work can be shared."""
    refused_calls: dict[str, str] = field(default_factory=dict)
    """The calls of layers that a rehearsal has shown cannot be divided, each with the cause."""
    tried_before_a_cut: list[str] = field(default_factory=list)
    """Of the outlines of collated pieces: what has done no harm in a piece that another followed."""
    tried_after_a_cut: list[str] = field(default_factory=list)
    next_try: int = 0
    pause: int = 1

    def tries_the_step(self, number: int) -> bool:
        return not self.is_settled and number >= self.next_try

    def is_due(self, number: int) -> bool:
        """For the steps 1, 2, 4, 8 and so on."""
        return number.bit_count() == 1 or not self.findings or number == self.next_try

    def tried_at_any_cut(self) -> frozenset[str]:
        return frozenset(self.tried_before_a_cut).intersection(self.tried_after_a_cut)

    def give_up(self, cause: str) -> None:
        self.cause, self.is_settled = cause, True

    def wait(self, cause: str, number: int) -> None:
        """Each time for twice as long."""
        self.cause, self.next_try, self.pause = cause, number + self.pause, 2 * self.pause

    def fall_back_on_a_sequence(self) -> None:
        self.runs_in_sequence, self.is_settled, self.next_try, self.findings = True, False, 0, {}

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))
