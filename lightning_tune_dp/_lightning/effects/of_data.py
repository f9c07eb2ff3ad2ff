"""The record of a dataset or a `collate_fn`, around loading that is to leave no trace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

from torch.utils.data import get_worker_info

from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.kinds import Kind, is_a_file_to_read, is_a_handle
from lightning_tune_dp._lightning.effects.record import Change, Record
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.effects.watch import Watch


class _OfData(Record):
    """A file that is read is a part of the data, and its position is its state."""

    def enter(self, start: list[Node]) -> None:
        super().enter(start)
        known = {id(node.obj) for node in self.saved}
        for table in [node for node in self.nodes.values() if node.key is walk.VARS]:
            for name, value in table.content.items():
                if is_a_file_to_read(value) and id(value) not in known:
                    file = Node(value, table, name)
                    self.saved[file] = copies.copy_of(file)

    def changes(self, among: list[Node] | None = None) -> Iterator[Change]:
        """An object that has closed a file, or gone on to another, is left so. It could not go back."""
        found = list(super().changes(among))
        gone_on = {each.node for each in found if is_a_handle(each.old) and is_a_handle(each.new)}
        gone_on |= {node.parent for node in self.saved if node.parent and node.kind is Kind.OUTSIDE and node.obj.closed}
        return (each for each in found if each.node not in gone_on and each.node.parent not in gone_on)

    def _is_void(self, change: Change) -> bool:
        return not is_a_file_to_read(change.new) and super()._is_void(change)


@contextmanager
def record_of_data(
    objects: Mapping[str, object], is_kept: Callable[[Node], bool] = copies.is_small
) -> Iterator[Record]:
    """A container may be as long as a dataset, so only its entries' identities count. Generators are left out."""

    def save(node: Node) -> copies.Saved | None:
        is_out_of_reach = get_worker_info() and getattr(node.obj, "is_cuda", False)  # a forked process has no card
        return copies.copy_of(node) if node.kind is Kind.ARRAY and not is_out_of_reach and is_kept(node) else None

    with closing(Watch(objects, lambda node: False, position=0)) as watch:
        yield _OfData(watch, save, is_append_only=lambda node: True)
