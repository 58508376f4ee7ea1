"""Bucket rules: which other sizes a winner is meant to cover."""

import bisect
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from veritune.storage import settings
from veritune.storage.bucket import Bucket, Range, is_size, pow2_range
from veritune.storage.values import Shape
from veritune.storage.wording import listing, suggestion
from veritune.tuner.declare.errors import DeclarationError

Rule = str | tuple[int, ...]  # A rule's name, or the upper edges of its buckets.
Override = Rule | dict[str, Rule]  # What a job uses in place of the declared rules.
DeclaredRules = str | Sequence[int] | Mapping[str, str | Sequence[int]]
_NAMED = ("exact", "pow2", "min2", "zero_nonzero")
_EDGES = {"min2": (1,), "zero_nonzero": ()}


@dataclass(frozen=True)
class Buckets:
    """A kernel's bucket rules: those of the sizes that are `named`, and one for the `rest`."""

    named: dict[str, Rule]
    rest: Rule

    @classmethod
    def parse(cls, declared: object, kernel: str) -> "Buckets":
        if isinstance(declared, Mapping):
            named = {n: _parse_rule(rule, f'{kernel}\'s rule for "{n}"') for n, rule in declared.items()}
            return cls(named, "exact")
        return cls({}, "exact" if declared is None else _parse_rule(declared, f"{kernel}'s buckets"))

    def is_exact(self, size: str) -> bool:
        return self.named.get(size, self.rest) == "exact"

    def check_names(self, sizes: Iterable[str], kernel: str) -> None:
        """Raises if a rule names a size that the kernel does not have."""
        sizes = list(sizes)
        for name in self.named:
            if name not in sizes:
                raise DeclarationError(
                    f'{kernel} has a bucket rule for "{name}", but no such size. '
                    f"Its sizes are {listing(sizes)}."
                )

    def of(self, shape: Shape, override: Override | None = None) -> Bucket:
        """The bucket that holds a shape. `override` replaces any rule but "exact"."""
        given = override if isinstance(override, dict) else dict.fromkeys(shape, override)
        widened = {
            name: _range_of(value, given.get(name) or self.named.get(name, self.rest))
            for name, value in shape.items()
            if is_size(value) and not self.is_exact(name)
        }
        return Bucket.exact(shape) | widened

    def key(self, shape: Shape) -> Hashable:
        """Equal only for shapes of one bucket, and several times quicker than `of`."""
        parts: list[object] = [*shape]
        for name, value in shape.items():
            is_int = type(value) is int
            parts.append(
                _range_of(value, self.named.get(name, self.rest)) if is_int else (type(value), repr(value))
            )
        return tuple(parts)


def _parse_rule(rule: object, what: str) -> Rule:
    """Checks a rule as an author wrote it. Errors call it `what`."""
    if isinstance(rule, str) and rule in _NAMED:
        return rule
    if isinstance(rule, list | tuple | range) and rule and all(is_size(e) and e >= 0 for e in rule):
        if list(rule) != sorted(set(rule)):
            raise DeclarationError(f"{what} has the edges {list(rule)}. They must increase.")
        return tuple(rule)
    hint = suggestion(rule, _NAMED) if isinstance(rule, str) else ""
    raise DeclarationError(
        f"{what} is {rule!r}, which is not a bucket rule. "
        f"Use {', '.join(_NAMED)} or a list of upper edges.{hint}"
    )


def rule_in(text: str, what: str) -> Override:
    """Parses a rule from text, such as "pow2" or "16,256", or rules by name, such as "M=16,256;N=pow2"."""
    if "=" not in text:
        return _one_rule_in(text, what)
    parts = (part.partition("=") for part in text.split(";"))
    return {name.strip(): _one_rule_in(rule.strip(), what) for name, _, rule in parts}


def _one_rule_in(text: str, what: str) -> Rule:
    if re.fullmatch(r"[\[(]?\s*\d+([,\s]+\d+)*[,\s]*[\])]?", text):
        return _parse_rule([int(edge) for edge in re.findall(r"\d+", text)], what)
    return _parse_rule(text.lower(), what)


def override_rule(text: str | None) -> Override | None:
    """Parses the text of VERITUNE_BUCKETS, if there is any, for `Buckets.of`."""
    return None if text is None else rule_in(text, "VERITUNE_BUCKETS")


def override_text(given: DeclaredRules | None) -> str | None:
    """A job's `buckets` as VERITUNE_BUCKETS would spell them. If there are none, it is that variable."""
    if given is None:
        return settings.buckets()
    if isinstance(given, Mapping):
        return ";".join(f"{name}={override_text(rule)}" for name, rule in given.items()) or None
    rule = _parse_rule(given, "buckets")
    return rule if isinstance(rule, str) else ",".join(map(str, rule))


def _range_of(size: int, rule: Rule) -> Range:
    if rule == "exact" or size <= 0:
        return size, size
    if rule == "pow2":
        return pow2_range(size)
    edges = (0, *(_EDGES[rule] if isinstance(rule, str) else rule))
    above = bisect.bisect_left(edges, size)
    return edges[above - 1] + 1, edges[above] if above < len(edges) else None
