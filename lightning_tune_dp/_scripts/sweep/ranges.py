"""The ranges on a command line, such as `loguniform(1e-4, 1e-1)`. They are parsed, and never evaluated."""

import difflib
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

_EXAMPLES = {
    "uniform": "uniform(0, 0.5)",
    "loguniform": "loguniform(1e-4, 1e-1)",
    "int": "int(1, 4)",
    "choice": "choice(adam, sgd)",
}
_OF_OTHER_TOOLS = {"randint": "int", "range": "int", "interval": "uniform", "float": "uniform", "grid": "choice"}
_QUOTES = {"'": "'", '"': '"', "\u2018": "\u2019", "\u201c": "\u201d"}
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_CALL = re.compile(r"([a-z][a-z _-]*)\((.*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Range:
    distribution: BaseDistribution
    texts: tuple[str, ...] = ()
    """The choices as they were typed, which is how the script gets them."""

    def text_of(self, value: Any) -> str:
        if self.texts:
            return self.texts[int(self.distribution.to_internal_repr(value))]
        # argparse takes -1e-05 for a flag, and YAML takes 1e-05 for a word.
        return format(Decimal(repr(value)), "f")


def parse(text: str) -> Range | None:
    """None for an argument that is not meant as a range."""
    if not (call := _CALL.fullmatch(_unquoted(" ".join(text.splitlines())).replace("\xa0", " "))):
        return None
    kind, rest = re.sub(r"[ _-]", "", call[1]).lower(), call[2].strip()
    if kind not in _EXAMPLES:
        close = _OF_OTHER_TOOLS.get(kind) or next(iter(difflib.get_close_matches(kind, _EXAMPLES, 1, 0.8)), None)
        if close is None:
            return None
        raise _refusal(text, close, f"there is no `{call[1].strip()}`")
    if not rest.endswith(")") or (values := _split(rest[:-1])) is None:
        raise _refusal(text, kind, "a bracket or a quote is not closed. Put the whole range into quotes")
    return _choice(text, values) if kind == "choice" else _between(text, kind, values)


def _between(text: str, kind: str, values: list[str]) -> Range:
    try:
        low, high = (float(each.replace("\u2212", "-").replace(" ", "")) for each in values)
    except ValueError:
        raise _refusal(text, kind, "it takes two numbers, with a comma between them") from None
    if not (math.isfinite(high - low) and low <= high):
        raise _refusal(text, kind, "its ends must be finite, with the lower one first")
    if kind == "loguniform" and low <= 0:
        raise _refusal(text, kind, "both ends must be above 0, which has no logarithm")
    if kind != "int":
        return Range(FloatDistribution(low, high, log=kind == "loguniform"))
    if not (low.is_integer() and high.is_integer() and max(-low, high) <= 2**53):
        raise _refusal(text, kind, "both ends must be whole numbers, up to 2**53")
    return Range(IntDistribution(int(low), int(high)))


def _choice(text: str, values: list[str]) -> Range:
    if not values:
        raise _refusal(text, "choice", "it has nothing to choose from")
    if len(set(values)) < len(values):
        raise _refusal(text, "choice", "it has a value twice")
    stored = list(map(_as_a_number, values))
    return Range(CategoricalDistribution(stored if len(set(stored)) == len(values) else values), tuple(values))


def _as_a_number(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(text)):
                return number
    return text


def _split(text: str) -> list[str] | None:
    """At the commas outside brackets and quotes. None if one of those stays open."""
    values = [""]
    awaited: list[str] = []
    for character in text:
        is_quoted = bool(awaited) and awaited[-1] in _QUOTES.values()
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif not is_quoted and character in _BRACKETS.values():
            return None
        elif not is_quoted and character in _BRACKETS:
            awaited.append(_BRACKETS[character])
        elif not is_quoted and character in _QUOTES and not values[-1][-1:].isalnum():
            awaited.append(_QUOTES[character])
        if character == "," and not awaited:
            values.append("")
        else:
            values[-1] += character
    return None if awaited else [_unquoted(each) for each in values if each.strip()]


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and _QUOTES.get(text[0]) == text[-1] else text


def _refusal(text: str, kind: str, problem: str) -> ValueError:
    return ValueError(f"{text!r} is not a range that can be searched: {problem}. An example is '{_EXAMPLES[kind]}'.")
