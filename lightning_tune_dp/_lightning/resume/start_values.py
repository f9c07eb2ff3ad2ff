"""Whether another trial, as under PBT, began its first epoch with the same value as this one.

If it did not, the value follows from the config, and the new config wins over whatever the other's fit has made of it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lightning_tune_dp._lightning.effects import copies, kinds, walk
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.record import DEVICE, STATE, WHOLE, Change, Record
from lightning_tune_dp._lightning.effects.walk import ABSENT, Node
from lightning_tune_dp._ranks.transport.digests import digest

_ANY_CONFIG, _OF_A_WEIGHT, _UNKNOWN = b"any", b"weight", b"unknown"
_Digests = dict[tuple[Node, Any], bytes]


class StartValues:
    def __init__(self, record: Record, model: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
        self._record, self._model, self._weights = record, model, weights
        self._weight_ids = set(map(id, weights.values()))
        self._copies_of_weights = self._find_copies_of_weights()
        self._before_the_check: _Digests = {}
        self._after_the_check: _Digests = {}
        self._at_the_start: _Digests = {}
        self._set_by_hooks: _Digests = {}
        self._from_before: _Digests = {}
        self.restored: _Digests = {}
        """Those that came with a stored value. Putting that in place says nothing about the config."""

    def _find_copies_of_weights(self) -> set[Node]:
        """Such as an average that `__init__` has made. It goes with the weights, whatever each trial's first were."""
        saved = {node: each for node, each in self._record.saved.items() if isinstance(node.obj, torch.Tensor)}
        shapes = {node.obj.shape for node in saved}
        weights = [each for each in self._weights.values() if isinstance(each, nn.Parameter)]
        marks = {digest(each) for each in weights if not nn.parameter.is_lazy(each) and each.shape in shapes}
        return {node for node, each in saved.items() if each.mark in marks}

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        """What happens inside, as in a sanity check that a resumed fit skips, says nothing about the config."""
        self._before_the_check = self._digests_now()
        yield
        self._after_the_check = self._digests_now()

    def note(self) -> None:
        """As the first epoch starts."""
        self._at_the_start = self._digests_now()
        for place, now in self._at_the_start.items():
            is_from_the_check = now == self._after_the_check.get(place)
            own = self._before_the_check.get(place) if is_from_the_check else now
            if own is not None:
                self._set_by_hooks[place] = own

    def _digests_now(self) -> _Digests:
        return {(change.node, change.key): self._digest_now(change) for change in self._record.changes()}

    def is_as_hooks_made_it(self, change: Change) -> bool:
        return _UNKNOWN != self._at_the_start.get((change.node, change.key), _UNKNOWN) == self._digest_now(change)

    def digest_at(self, node: Node, key: Any) -> bytes:
        if key is DEVICE:
            return _ANY_CONFIG
        if (node, key) in self.restored:
            return self.restored[node, key]
        if (node, key) in self._set_by_hooks:
            return self._set_by_hooks[node, key]
        if key is STATE and node in self._copies_of_weights:
            return _OF_A_WEIGHT
        if key is STATE or (isinstance(node.obj, nn.Parameter) and key == "data"):
            return self._record.saved[node].digest() if node in self._record.saved else _ANY_CONFIG
        if (node, key) not in self._from_before:
            old = node.content if key is WHOLE else node.content.get(key, ABSENT)
            if old is ABSENT and node.key is walk.VARS and node.parent is not None:
                old = vars(type(node.parent.obj)).get(key, getattr(type(node.parent.obj), key, ABSENT))
            self._from_before[node, key] = (
                _ANY_CONFIG if id(old) in self._weight_ids else self._digest(old, as_saved=True)
            )
        return self._from_before[node, key]

    def lets_through(self, node: Node, key: Any, value: Any, others_digest: bytes) -> bool:
        if others_digest == _OF_A_WEIGHT:
            return bool(node.obj.shape == value.shape)
        if others_digest != self.digest_at(node, key) or others_digest == _UNKNOWN:
            return False
        is_of_a_library = node.parent is not None and not kinds.can_hold_state(type(node.parent.obj))
        if not node.is_namespace or is_of_a_library or (node, key) in self._set_by_hooks:
            return True
        # What is made at its first use may be made from the config, and this trial makes its own.
        old = node.content.get(key, getattr(type(node.parent and node.parent.obj), key, None))
        has_weights = isinstance(value, nn.Module) and any(True for _ in value.parameters())  # as a late teacher
        is_state = has_weights or kind_of(type(value)) in kinds.CONTAINERS
        return is_state or not (old is None or isinstance(old, cached_property))

    def _digest_now(self, change: Change) -> bytes:
        return copies.mark_of(change.node).digest() if change.key is STATE else self._digest(change.new, as_saved=False)

    @cached_property
    def _weight_digests(self) -> set[bytes]:
        return set(map(digest, self._weights.values()))

    def _digest(self, value: Any, *, as_saved: bool) -> bytes:
        """Of its settings. Weights and their copies do not count, since each trial has its own."""
        known, parts = self._record.nodes, []

        def passes_over(node: Node) -> bool:
            is_known = id(node.obj) in known and node.parent is not None and node.parent.parent is not None
            was_added = as_saved and node.parent is not None and id(node.parent.obj) in known
            return (
                was_added
                or node.key is walk.GLOBALS
                or node.kind in (Kind.CLASS, Kind.MODULE)
                or is_known
                or node.obj is self._model
            )

        for node in walk.walk(walk.roots({"": [value]}), {}, passes_over):
            saved = known.get(id(node.obj)) if as_saved else None
            content = node.content if saved is None else saved.content
            if type(content) in (dict, list, set):
                entries = content.values() if type(content) is dict else content
                parts.append([each if walk.is_constant(each) else type(each) for each in entries])
            if copies.has_state(node) and not isinstance(node.obj, nn.Parameter):
                if (mark := (saved and self._record.saved.get(saved)) or copies.mark_of(node)).is_blind:
                    return _UNKNOWN
                parts.append([mark.digest() not in self._weight_digests and mark.digest()])
        return digest(parts)
