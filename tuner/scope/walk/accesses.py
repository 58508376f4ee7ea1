"""Which parts of the live objects a kernel's code reads, and which it writes.

What the code writes is state, such as a counter or a cache, and is no condition.
"""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from types import ModuleType

from veritune.tuner.scope import sources
from veritune.tuner.scope.name_analysis import ANY, COPY, Reads
from veritune.tuner.scope.probes import Place
from veritune.tuner.scope.references import Variable, is_platform

_WHOLE = "(whole)"  # Among the state, this marks an object that is read by reflection.
_COMPUTED = "(computed)"  # This marks one that is written under computed names.


class Accesses:
    """Applies `Reads`, which knows only names, to the objects that a walk has found under those names."""

    def __init__(self, reads: Reads, snapshot: sources.Snapshot | None) -> None:
        self.reads, self._snapshot = reads, snapshot
        self._state = set[Hashable]()  # The identities of variables, and (id, step) for parts of objects.

    def __len__(self) -> int:
        """It grows whenever something is learnt."""
        return len(self._state)

    def renew(self) -> None:
        """Takes in what `reads` has gained. Each walk starts with this."""
        self._writes, self._defaulted = self.reads.written(), self.reads.written(self.reads.defaulted)
        self._reflected, self._computed = self.reads.read_whole(), self.reads.behind(self.reads.computed)
        self._indexed = self.reads.behind(self.reads.indexed)
        self.reads.attributes |= self._writes.get(COPY, set())  # `mine.size *= 2` starts from the original's.

    def note(self, value: object, handles: frozenset[str]) -> None:
        """Notes what the code does to an object that it reaches by these handles."""
        self._state |= {(id(value), step) for each in handles for step in self._writes.get(each, ())}
        self._state |= {(id(value), _WHOLE)} if handles & self._reflected else set()
        self._state |= {(id(value), _COMPUTED)} if handles & self._computed else set()

    def note_module(self, module: ModuleType, handles: frozenset[str]) -> None:
        self._state |= {(id(vars(module)), name) for each in handles for name in self._writes.get(each, ())}
        self._state |= {(id(module), _WHOLE)} if handles & self._reflected else set()

    def note_assigned(self, variables: Iterable[Variable]) -> None:
        self._state |= {variable.identity for variable in variables}

    def note_read_whole(self, values: Iterable[object]) -> None:
        self._state |= {(id(value), _WHOLE) for value in values}

    def is_assigned(self, variable: Variable) -> bool:
        return variable.identity in self._state

    def is_filled(self, container: object) -> bool:
        return (id(container), ANY) in self._state

    def is_read_whole(self, value: object) -> bool:
        return (id(value), _WHOLE) in self._state

    def has_computed_writes(self, value: object) -> bool:
        return (id(value), _COMPUTED) in self._state

    def keys_set_in(self, handles: Collection[str]) -> set[str]:
        """The keys that the code assigns in a table with these handles, or gives an unknown default."""
        defaulted = {key for each in handles for key in self._defaulted.get(each, ())}
        assigned = {key for each in handles for key in self._writes.get(each, ())}
        return assigned | {key for key in defaulted if self.default_of(key) is None}

    def default_of(self, key: str) -> str | None:
        """The one string that `setdefault` gives a key."""
        defaults = self.reads.defaults.get(key, set())
        return min(defaults) if len(defaults) == 1 and ANY not in defaults else None

    def fills_on_read(self, table: object, place: Place) -> bool:
        is_indexed = isinstance(table, defaultdict) and place.handles & self._indexed
        return bool(is_indexed or place.handles & self._defaulted.keys()) and not place.is_described

    def is_written(self, value: object, step: Hashable) -> bool:
        """Whether the code writes a key or an attribute. A computed one is most likely among its strings."""
        is_computed = self.has_computed_writes(value) and step in self.reads.strings
        return is_computed or (id(value), step) in self._state

    def wanted(self, value: object, names: Collection[str]) -> set[str]:
        """Those of an object's attributes that the code may read."""
        attributes = self.reads.attributes
        is_whole = self.is_read_whole(value) and not self.has_computed_writes(value)
        return {name for name in names if in_source(name) in attributes or (is_whole and name[0] != "_")}

    def is_read(self, value: object, kind: type, name: str) -> bool:
        return bool(self.wanted(value, [name])) and not self.is_state(value, kind, name)

    def is_state(self, value: object, kind: type, name: str) -> bool:
        """Whether the code writes an attribute, or its class computes it from the process's rank or id."""
        if self.is_written(value, in_source(name)) or isinstance(
            getattr(kind, name, None), functools.cached_property
        ):
            return True
        file = (
            None
            if is_platform(kind.__module__)
            else getattr(sys.modules.get(kind.__module__), "__file__", None)
        )
        return name in sources.per_process_attributes(sources.read(file, self._snapshot) if file else "")


def in_source(name: str) -> str:
    """An attribute as code spells it. Python stores `self.__size` as `_Tile__size`."""
    return re.sub(r"^_[^\W_]\w*?(?=__\w)", "", name)
