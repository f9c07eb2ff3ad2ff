"""The outcomes of all ranks' pieces become that of the batch, by the rules that a rehearsal has found."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.step.candidate import LOSS, SAMPLES, WEIGHT, Outcome
from lightning_tune_dp._lightning.step.outlines import Outline
from lightning_tune_dp._lightning.step.plan import Findings
from lightning_tune_dp._lightning.step.rehearsal import graph, rules, trees
from lightning_tune_dp._lightning.step.rehearsal.judging import complaint_about
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._lightning.step.rehearsal.rules import MEAN, SAME, Rule
from lightning_tune_dp._lightning.step.rehearsal.trees import Path
from lightning_tune_dp._lightning.step.team import Form, Team

SOMETHING_NEW = "some steps do things that the test runs on a few samples did not do"


class Message(NamedTuple):
    """Of one rank."""

    signatures: set[tuple[int, int]]
    """For each piece: a number for what it has done, and one for its words, flags and weights."""
    rows: list[list[Any]]
    """The values of each piece."""


@lru_cache(maxsize=256)
def _number_for(value: tuple[Any, ...]) -> int:
    """Python's own hash of a string is another in each process."""
    return zlib.crc32(repr(value).encode())


class Joining:
    """For one try at one step."""

    def __init__(self, findings: dict[str, Findings], team: Team, weights: Mapping[int, int]) -> None:
        """By their ids, the `weights` have numbers that are the same on all ranks."""
        self._all_findings, self._team, self._weights = findings, team, weights
        self.checkpoints = False
        """In the reentrant way, in which a parameter may get its gradient in several goes."""
        self._signatures: set[tuple[int, int]] = set()
        self._rows: list[list[Any]] = []
        self._on_the_card: list[torch.Tensor] = []

    def add(self, outcome: Outcome) -> Outline:
        """Returns the sizes that the piece has had."""
        if (findings := self._all_findings.get(outcome.head.shape)) is None:
            raise Objection(
                "the loss is compiled, which hides the number that it is divided by"
                if outcome.head.is_opaque
                else SOMETHING_NEW
            )
        self.findings, self._example, known = findings, outcome.values, findings["rules"]
        self._head = outcome.head
        leaves = self._leaves = trees.leaves(outcome.values, known)
        if not known.keys() >= leaves.keys():
            raise Objection(SOMETHING_NEW)
        self._paths = [path for path, leaf in leaves.items() if known[path] and _travels(leaf, known[path])]
        nodes = list(graph.nodes_of([] if outcome.loss is None else [outcome.loss]))
        operations, sizes = graph.operations_of(nodes)
        self.checkpoints |= "CheckpointFunctionBackward" in operations
        done: tuple[Any, ...] = tuple(sorted(operations.items() if findings["graph_has_one_size"] else operations))
        words: tuple[Any, ...] = tuple(leaf for leaf in leaves.values() if isinstance(leaf, str | bool | None))
        weights = [self._weights.get(id(each), 0) for each in graph.leaves_among(nodes)]
        sizes.add(("other leaves than weights", str(0 in weights)))
        if findings["graph_has_one_size"]:  # as with `self.heads[tasks[0]]`, whose graphs are alike but for these
            words += (sum(weights), *sorted(outcome.marks))
        if outcome.values["samples"]:
            self._signatures.add((_number_for((*leaves, *done)), _number_for(words)))
            self._rows.append([leaves[path] for path in self._paths])
        shapes = outcome.values.get("shapes", {}).items()  # by their paths, of which the start names the batch's field
        return sizes | {(path.partition(",")[0], tuple(shape)) for path, shape in shapes}

    @property
    def rule_of_the_loss(self) -> Rule:
        return self.findings["rules"][LOSS][0]

    def divisor(self) -> Any:
        """Of the loss of the piece that was added last."""
        return self._leaves[self.rule_of_the_loss[1]]

    def message(self) -> Message:
        """Single numbers on the host are read all at once. What is on a card stays there, if it may."""
        stays = self._team.device.type == "cuda" and not self.findings["must_read"]
        numbers = []
        for row in self._rows:
            for at, leaf in enumerate(row):
                if isinstance(leaf, torch.Tensor) and stays and leaf.is_cuda:
                    self._on_the_card.append(leaf)
                    row[at] = Form.of(leaf)
                elif isinstance(leaf, torch.Tensor) and leaf.ndim == 0:
                    numbers.append((row, at))
        for device in {row[at].device for row, at in numbers}:
            here = [(row, at) for row, at in numbers if getattr(row[at], "device", None) == device]
            for (row, at), number in zip(
                here, torch.stack([row[at].double() for row, at in here]).tolist(), strict=True
            ):
                row[at] = number
        return Message(self._signatures, self._rows)

    def check(self, everyone: Sequence[Message]) -> int:
        """Raises the same `Objection` on every rank, or returns the step's signature."""
        if len(signatures := set().union(*(message.signatures for message in everyone))) != 1:
            raise Objection("some of its samples take a different path through the code than the rest")
        rows = [row for message in everyone for row in message.rows]
        if len(rows[0]) != len(self._paths):  # a stand-in has the samples of a piece that counts
            raise RuntimeError("The ranks' steps have given different values for the same samples.")
        self._columns = dict(zip(self._paths, zip(*rows, strict=True), strict=True))
        for path, column in self._columns.items():
            fits = self.findings["rules"][path]
            if not rules.can_join(fits[0], column) or not self._agree(fits, column):
                raise Objection(complaint_about(path))
        if any(map(self._may_have_been_clamped, self._columns)):
            raise Objection("a part of its batch has nothing to learn from")
        # A term whose factor was zero has not been rehearsed.
        zeros = [path for path, column in self._columns.items() if path[0] == "fixed" and column[0] == 0]
        return _number_for((signatures.pop()[0], *zeros))

    def _may_have_been_clamped(self, path: Path) -> bool:
        """The divisor of a mean, in a part that has nothing to count. To 1 it may have been clamped out of sight."""
        kind, divisor = self.findings["rules"][path][0]
        if kind != MEAN or divisor == SAMPLES or isinstance((counts := self._columns[divisor])[0], Form):
            return False
        if path == LOSS and (0 in counts or (1, 0) in zip(counts, self._columns[LOSS], strict=True)):
            return True
        is_a_means_own = LOSS in self._columns and divisor[0] == "divisors" and divisor[1] not in self._head.quotients
        is_at_the_floor = bool(min(counts) <= self.findings["floor"] * (1 + 1e-6))
        return is_at_the_floor or (1 in counts and not (is_a_means_own or divisor == WEIGHT))

    def _agree(self, fits: list[Rule], column: Sequence[Any]) -> bool:
        """As far as the host can tell."""
        if len(fits) == 1 and SAME not in fits:
            return True
        if isinstance(column[0], Form):
            return _are_in_proportion([self._columns.get(divisor, ()) for kind, divisor in fits if kind == MEAN])
        results = list(column) if SAME in fits else []
        for rule in fits:
            weights = self._columns.get(rule[1], ()) if rule[0] == MEAN else [None]
            if weights and not isinstance(weights[0], Form):
                results.append(rules.join(rule, column, weights if rule[0] == MEAN else ()))
        if isinstance(column[0], float | int):
            return all(
                math.isclose(each, results[0], rel_tol=1e-7) or (each != each and results[0] != results[0])
                for each in results
            )
        return all(rules.are_close(each, results[0], 0) for each in results[1:])

    def join(self, everyone: Sequence[Message]) -> tuple[dict[str, Any], Any]:
        """After `check`. The batch's values, and the divisor of its loss."""
        forms = [[leaf for row in message.rows for leaf in row if isinstance(leaf, Form)] for message in everyone]
        if any(forms):
            arrived = (tensor for theirs in self._team.exchange(self._on_the_card, forms) for tensor in theirs)
            rows = [
                [next(arrived) if isinstance(leaf, Form) else leaf for leaf in row]
                for row in zip(*self._columns.values(), strict=True)
            ]
            self._columns = dict(zip(self._paths, zip(*rows, strict=True), strict=True))
        joined: dict[Path, Any] = {}
        for path, column in self._columns.items():
            if (rule := self.findings["rules"][path][0]) != SAME and path[0] not in ("divisors", "shapes"):
                value = rules.join(rule, column, self._columns[rule[1]] if rule[0] == MEAN else ())
                joined[path] = rules.like(self._leaves[path], value)
        is_a_mean = LOSS in joined and self.rule_of_the_loss[0] == MEAN
        divisor = rules.join(rules.SUM, self._columns[self.rule_of_the_loss[1]]) if is_a_mean else None
        return trees.with_leaves(self._example, joined), divisor


def _are_in_proportion(divisors: list[Sequence[Any]]) -> bool:
    """Those that are on the host. Then the means by them are equal, whatever the values."""
    known = [each for each in divisors if each and not isinstance(each[0], Form)]
    return all(
        math.isclose(one * sum(each), other * sum(known[0]), rel_tol=1e-7)
        for each in known[1:]
        for one, other in zip(known[0], each, strict=True)
    )


def _travels(leaf: Any, fits: list[Rule]) -> bool:
    """Not a word, a flag or a function that is the same in all pieces."""
    return fits != [SAME] or (rules.is_numeric(leaf) and not isinstance(leaf, bool))
