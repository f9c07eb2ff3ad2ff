"""Who holds which share of which card. Plain values, with no Ray."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from lightning_tune_dp._ranks.process.cards import Card

_SLACK = 1e-6


@dataclass(frozen=True)
class Need:
    devices: int
    fraction: float
    memory_gb: float | None


class Ledger:
    def __init__(self) -> None:
        self.leases: dict[Hashable, tuple[Need, list[Card]]] = {}
        self._free_without_us: dict[str, float] = {}

    def choose(self, need: Need, cards: Sequence[Card]) -> list[Card] | str:
        """The best of those cards, as NVML shows them now, or else the reason to wait."""
        room = {card.uuid: self._room_gb(card) for card in cards}
        with_share = [card for card in cards if self._load(card) + need.fraction <= 1 + _SLACK]
        fitting = [card for card in with_share if room[card.uuid] >= (need.memory_gb or 0) or need.memory_gb is None]
        if len(fitting) < need.devices:
            return self._reason(need, cards, with_share, room)
        if need.memory_gb is None:
            fitting.sort(key=lambda card: (self._load(card), -room[card.uuid], card.index))
        else:
            fitting.sort(key=lambda card: (-room[card.uuid], self._load(card), card.index))
        return sorted(fitting[: need.devices], key=lambda card: card.index)

    def _needs_on(self, card: Card) -> list[Need]:
        return [need for need, held in self.leases.values() if any(card.uuid == other.uuid for other in held)]

    def _load(self, card: Card) -> float:
        return sum(need.fraction for need in self._needs_on(card))

    def _room_gb(self, card: Card) -> float:
        """NVML shows what our trials use so far, not what they were promised. Neither may be counted twice."""
        needs = self._needs_on(card)
        before = max(self._free_without_us.get(card.uuid, 0), card.free_gb) if needs else card.free_gb
        self._free_without_us[card.uuid] = before
        return min(card.free_gb, before - sum(need.memory_gb or 0 for need in needs))

    def _reason(self, need: Need, cards: Sequence[Card], with_share: Sequence[Card], room: dict[str, float]) -> str:
        if len(cards) < need.devices:
            return f"other jobs hold all but {len(cards)} of this node's GPUs from Ray, as `ray status` shows"
        notes = []
        for card in cards:
            if card not in with_share:
                notes.append(f"gpu{card.index} is leased to other trials")
            elif room[card.uuid] < (need.memory_gb or 0):
                notes.append(card.describe_busy(room[card.uuid]))
        return "; ".join(notes)
