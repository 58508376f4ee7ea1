"""What tells entries apart, by name: for the files that hold less of an entry than a database does.

A table or a Python module has one place for what may be several winners. Rather than pick one, an export
names the traits in which they differ, and the user chooses with `--only NAME=VALUE`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from veritune.storage.errors import InputError
from veritune.storage.records import Entry
from veritune.storage.values import dtype_name
from veritune.storage.wording import listing, shown, suggestion

Traits = dict[str, str]


def of_scope(entry: Entry) -> Traits:
    """An entry's code, compiler, device, dtype, arguments and conditions."""
    scope = entry.scope
    named = {**scope.arguments, **scope.conditions}
    fields = {"code": scope.code, "compiler": scope.compiler, "device": scope.device, "dtype": scope.dtype}
    fields |= {
        "arch": scope.arch,
        "sm_count": str(scope.sm_count),
        "variant": getattr(entry.origin, "variant", None),
    }
    # An argument may be called `dtype` or `device`.
    named = {f"argument.{name}" if name in fields else name: text for name, text in named.items()}
    return named | {name: str(text) for name, text in fields.items() if text}


def of_entry(entry: Entry) -> Traits:
    """The traits of its scope, and its sizes."""
    scoped = of_scope(entry)
    return scoped | {f"size.{n}" if n in scoped else n: str(size) for n, size in entry.shape.items()}


def chosen(entries: Sequence[Entry], only: Mapping[str, object]) -> list[Entry]:
    """The entries that have no other value for these traits. An empty value chooses those that lack one."""
    for name, value in only.items():
        named = [entry.assumed_values | of_entry(entry) for entry in entries]
        found = [traits.get(name) for traits in named]
        if entries and value != "" and not any(text and _fits(text, value) for text in found):
            known = {trait for traits in named for trait in traits}
            hint = f" They have {_values(found)}." if name in known else suggestion(name, known)
            raise InputError(f"No entry has {name}={value}.{hint}")
        entries = [e for e, text in zip(entries, found, strict=True) if text is None or _fits(text, value)]
    return list(entries)


def refuse_mixing(whole: Sequence[Traits], what: str, partial: Sequence[Traits] = ()) -> None:
    """Raises if winners that would share a place differ. `partial` ones agree on what they leave out.

    The error's example chooses the first.
    """
    differences = {}
    for name in dict.fromkeys(name for traits in (*whole, *partial) for name in traits):
        texts = [*(each.get(name) for each in whole), *(each[name] for each in partial if name in each)]
        if len(set(texts)) > 1:
            differences[name] = texts
    if differences:
        name, texts = next(iter(differences.items()))
        ways = listing(f"{name} ({_values(texts)})" for name, texts in differences.items())
        raise InputError(
            f"{what} cannot tell apart winners that differ in {ways}. "
            f"Choose one, as with --only {shown(f'{name}={next(filter(None, texts))}')}."
        )


def refuse_mixed_values(entries: Sequence[Entry], what: str) -> None:
    """Raises if winners that would share a place assume different values of one condition."""
    refuse_mixing([], what, [entry.assumed_values for entry in entries])


def _fits(text: str, value: object) -> bool:
    """Whether a user's value stands for a trait's text. A flag's is JSON, and a dtype has many spellings."""
    with suppress(InputError):
        if text == dtype_name(value):
            return True
    return str(value).lower() in (text.lower(), text.strip('"').lower())


def _values(texts: Sequence[str | None]) -> str:
    return " or ".join(sorted({"none" if text is None else text for text in texts}))
