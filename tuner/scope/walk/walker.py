"""The state of a walk: where it has been, where it has yet to go, and the conditions that it has found."""

import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Hashable
from types import FunctionType
from typing import Any

from veritune.tuner.declare.call import Arguments
from veritune.tuner.scope import conditions
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.name_analysis import ANY, ENVIRONMENT, Reads
from veritune.tuner.scope.probes import KeptIn, Place, ProbeWriter
from veritune.tuner.scope.references import Variable
from veritune.tuner.scope.walk.accesses import Accesses

_MOST_OBJECTS, _MOST_DEPTH = 4000, 24


class Walker:
    """What the functions for each kind of value share. `look_at` hands a value to the right one of them.

    Attributes:
        reads: The names that the functions found so far use. It grows from walk to walk.
        accesses: Those names, applied to the objects. So does this.
        functions: Those functions, each with the variables that it reads.
        environments: The handles of `os.environ`.
        calls_unseen: Whether a function is another package's, and so is not followed in full.
        found: The conditions of this walk by name, each with its place, its value and its index in the probe.
        seen: What this walk has looked inside, each with the source that first read it.
    """

    def __init__(
        self,
        look_at: Callable[["Walker", Any, Place], None],
        code: Fingerprint,
        sizes: Collection[str],
        unscoped: Collection[str],
    ) -> None:
        self._look_at, self.code, self._sizes, self._unscoped = look_at, code, sizes, unscoped
        self.reads, self.functions = Reads(), dict[FunctionType, dict[str, Variable]]()
        self.accesses = Accesses(self.reads, code.snapshot)
        self.calls_unseen, self.environments = False, {ENVIRONMENT, "environb"}

    @property
    def progress(self) -> tuple[int, ...]:
        """It changes if a walk has learnt something that may lead the next one further."""
        return len(self.functions), len(self.accesses), len(self.environments)

    def walk(self, function: object, objects: Arguments) -> None:
        """Starts afresh, and goes through all that a function and these arguments lead to."""
        self.accesses.renew()
        self.writer, self._looks = ProbeWriter(), 0
        self.found: dict[str, tuple[Place, Any, int | None]] = {}
        self.seen: dict[Hashable, tuple[str | None, object]] = {}
        self.unseen, self.modules = set[str](), set[str]()
        self.queue = deque([(function, Place("", None, frozenset(), KeptIn.CODE))])
        for number, (name, value) in enumerate(objects.items()):
            handles = frozenset([f"{getattr(function, '__name__', '')}:{name}"])
            self.queue.append((value, Place(name, f"a{number}", handles, KeptIn.ARGUMENT, name)))
        while self.queue:
            self.visit(*self.queue.popleft())

    def visit(self, value: Any, place: Place) -> None:
        try:
            self._look_at(self, value, place)
        except Exception:  # A proxy may raise at any touch, and the kernel must run all the same.
            self.unseen.add(place.label)

    def is_new(self, value: object, place: Place, handles: object) -> bool:
        """Whether to look inside a value. A table is read anew under each name, as other keys may be used."""
        key = id(value), place.argument, handles, place.kept is KeptIn.ENTRY
        if key in self.seen and not isinstance(value, tuple):
            if place.argument and (source := self.seen[key][0]):
                self.writer.guard(place, f"{place.source} is {source}")
            return False
        self._looks += 1
        if self._looks > _MOST_OBJECTS or place.depth > _MOST_DEPTH:
            self.unseen.add(f"the far parts of {re.split(r'[.[]', place.label)[0]}")
            return False
        self.seen[key] = place.source, value
        return True

    def note_state(self, label: str, value: object) -> None:
        """For a value that the code both sets and reads. Unless it is a counter, others may set it too."""
        if conditions.is_scalar(value):
            self.unseen.add(f"{label} (which it also sets)")

    def note(self, place: Place, value: Any, source: str | None = None) -> None:
        """Notes a condition. With a `source`, the probe reads it, so it may change without a new reading."""
        parts = list(conditions.flattened(value)) if place.argument else []
        is_size = bool(parts) and all(type(part) is int for part in parts)
        is_size &= any(place.handles.intersection(self._sizes)) or (place.is_described and ANY in self._sizes)
        is_left_out = is_size or place.argument in self._unscoped
        # A float that is left out may be new on each call, as a learning rate is.
        index = self.writer.value(source) if source and not (is_left_out and type(value) is float) else None
        if not is_left_out:
            names = (place.label + "'" * count for count in itertools.count())  # Modules may share a name.
            self.found[next(name for name in names if name not in self.found)] = place, value, index
