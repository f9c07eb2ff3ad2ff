"""Random nests of containers, arrays, frames and objects, and random changes to them. A seed decides everything."""

import random
import zlib
from collections import deque

import numpy as np
import pandas as pd
import torch

MANY, LARGE = 320, 10_000
"""The entries of a long container, and the float64 elements of an array above 64 KB."""
FEW = 4
"""No short list or array has more entries, so that a test can choose a size of pieces which none has by chance."""


class Plain:
    pass


class Slotted:
    __slots__ = ("first", "second", "third")


def atom(chance):
    number = chance.randrange(10**6)
    return chance.choice([number, number, number / 8, f"text {number}", None, number % 2 == 0])


def _length(chance):
    return MANY if chance.random() < 0.15 else chance.randint(0, FEW)


def _array(chance):
    shape = chance.choice([(), (FEW,), (2, 3), (LARGE,), (100, LARGE // 100)])
    return np.array(np.random.default_rng(chance.randrange(10**6)).random(shape))


def _frame(chance):
    rows = chance.choice([2, FEW, MANY])
    return pd.DataFrame({"count": np.arange(rows), "score": np.full(rows, chance.random())})


LEAVES = (
    _array,
    lambda chance: torch.tensor(_array(chance)),
    _frame,
    lambda chance: set(chance.sample(range(10**6), _length(chance))),
    lambda chance: [atom(chance) for _ in range(_length(chance))],
    lambda chance: deque((atom(chance) for _ in range(_length(chance))), chance.choice([None, FEW])),
    lambda chance: {key: atom(chance) for key in range(_length(chance))},
)


def _object(kind, values):
    made = kind()
    for name, value in zip(Slotted.__slots__, values, strict=False):
        setattr(made, name, value)
    return made


BRANCHES = (
    list,
    tuple,
    deque,
    lambda values: {f"key {number}": value for number, value in enumerate(values)},
    lambda values: [*([number] for number in range(MANY)), *values],
    lambda values: dict(enumerate([*values, *([number] for number in range(MANY))])),
    lambda values: _object(Plain, values),
    lambda values: _object(Slotted, values),
)


def _grow(chance, depth, made):
    if made and chance.random() < 0.15:
        return chance.choice(made)
    if depth == 0 or chance.random() < 0.2:
        node = chance.choice(LEAVES)(chance)
    else:
        node = chance.choice(BRANCHES)([_grow(chance, depth - 1, made) for _ in range(chance.randint(1, 3))])
    made.append(node)
    return node


def grow(seed, count=10):
    """A tuple of nests, which share some of their parts."""
    chance, made = random.Random(seed), []
    return tuple(_grow(chance, 3, made) for _ in range(count))


def _children(node):
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, list | tuple | deque):
        return list(enumerate(node))
    if isinstance(node, Plain):
        return sorted(vars(node).items())
    if isinstance(node, Slotted):
        return [(name, getattr(node, name)) for name in Slotted.__slots__ if hasattr(node, name)]
    return []


def _is_atom(node):
    return node is None or isinstance(node, int | float | str)


def _pick(node, chance):
    """Goes down a random way to something that can be changed. The ends of a long container are favoured."""
    for _ in range(6):
        inner = [child for _, child in _children(node) if not _is_atom(child)]
        if not isinstance(node, tuple) and (not inner or chance.random() < 0.3):
            break
        node = chance.choice(chance.choice([inner, inner[:2] + inner[-2:]]) if len(inner) >= MANY else inner)
    return [] if isinstance(node, tuple) else node


def _change_sequence(node, new, chance):
    changes = [lambda: node.append(new), lambda: node.extend([new, atom(chance)])]
    if node:
        at = chance.randrange(len(node))
        changes += [node.pop, node.reverse, lambda: node.__setitem__(at, new), lambda: node.__delitem__(at)]
        changes += [node.rotate, lambda: node.appendleft(new)] if isinstance(node, deque) else [node.clear]
    chance.choice(changes)()


def _change_dict(node, new, chance):
    changes = [lambda: node.update({f"new {chance.randrange(100)}": new})]
    if node:
        key = chance.choice(list(node))
        changes += [lambda: node.update({key: new}), lambda: node.pop(key), lambda: node.update({key: node.pop(key)})]
    chance.choice(changes)()


def _change_set(node, new, chance):
    if node and chance.random() < 0.6:
        node.remove(chance.choice(sorted(node)))
    if not node or chance.random() < 0.6:
        node.add(chance.randrange(10**6))


def _change_object(node, new, chance):
    name = chance.choice(Slotted.__slots__)
    if hasattr(node, name) and chance.random() < 0.3:
        delattr(node, name)
    else:
        setattr(node, name, new)


def _change_array(node, new, chance):
    if isinstance(node, torch.Tensor):
        node = chance.choice([node, node.data, node.numpy()])  # torch counts no change that is made through those two
    node[chance.choice([..., tuple(chance.randrange(size) for size in node.shape)])] += chance.randint(1, 99)


def _change_frame(node, new, chance):
    way, number = chance.randrange(4), chance.randint(1, 99)
    if way == 0:
        node.iloc[chance.randrange(len(node)), 1] += number
    elif way == 1:
        node["count"] += number
    elif way == 2:
        node[f"column {number % 3}"] = number
    else:
        node.loc[len(node)] = number


CHANGES = (
    (list | deque, _change_sequence),
    (dict, _change_dict),
    (set, _change_set),
    (Plain | Slotted, _change_object),
    (np.ndarray | torch.Tensor, _change_array),
    (pd.DataFrame, _change_frame),
)


def change(nests, seed):
    """One change of any kind. What it puts in may be a part that is held elsewhere, which can close a circle."""
    chance = random.Random(seed)
    node = _pick(nests, chance)
    new = chance.choice([lambda: atom(chance), lambda: _grow(chance, 1, []), lambda: _pick(nests, chance)])()
    next(function for kind, function in CHANGES if isinstance(node, kind))(node, new, chance)


def _walk(nests):
    """Each way to a part, as keys. A part that has been met before is not entered again."""
    entered, waiting = set(), deque([((), nests)])
    while waiting:
        path, node = waiting.popleft()
        yield path, node
        if id(node) not in entered:
            entered.add(id(node))
            waiting.extend(((*path, key), child) for key, child in _children(node))


def collectors(nests):
    """The ways to the containers that hold no others, with the name of each one's type."""
    found = [
        (path, type(node).__name__)
        for path, node in _walk(nests)
        if isinstance(node, list | deque | set | dict) and all(_is_atom(child) for _, child in _children(node))
    ]
    return tuple(each for each in found if not isinstance(each[0][-1], int) or each[0][-1] % 100 < FEW)


def add(nests, ways, seed):
    """Adds an entry to one of the `collectors`, without reading it."""
    chance, node = random.Random(seed), nests
    path, kind = chance.choice(ways)
    for key in path:
        node = getattr(node, key) if key in Slotted.__slots__ else node[key]
    if kind == "set":
        node.add(chance.randrange(100))
    elif kind == "dict":
        node[chance.randrange(2 * FEW)] = atom(chance)
    else:
        node.append(atom(chance))


def _content(node):
    if isinstance(node, np.ndarray | torch.Tensor):
        array = node if isinstance(node, np.ndarray) else node.numpy()
        return array.shape, str(array.dtype), zlib.crc32(array.tobytes())
    if isinstance(node, pd.DataFrame):
        return list(node.index), [(name, _content(column.to_numpy())) for name, column in node.items()]
    if isinstance(node, set):
        return sorted(node)
    if _is_atom(node):
        return node
    return [key for key, _ in _children(node)], getattr(node, "maxlen", None)


def describe(nests):
    """For each way to a part: its type and content, or the first way to it if it is shared."""
    first_ways, description = {}, {}
    for path, node in _walk(nests):
        first = path if _is_atom(node) else first_ways.setdefault(id(node), path)
        description[path] = (type(node), _content(node)) if first == path else ("the same object as", first)
    return description


def assert_same(actual, expected):
    """Types, contents, order and which parts are shared."""
    actual, expected = describe(actual), describe(expected)
    wrong = [path for path in expected | actual if actual.get(path) != expected.get(path)]
    lines = [f"{path}: {actual.get(path)!s:.150}, and not {expected.get(path)!s:.150}" for path in wrong[:5]]
    assert not wrong, "\n".join([f"{len(wrong)} parts differ", *lines])
