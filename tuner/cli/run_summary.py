"""What `veritune run` prints when its program has ended: a line of totals, the details, and a table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from veritune.storage.values import key_of, words
from veritune.storage.wording import counted
from veritune.tuner.autotune.event_log import Event, KeyStatus, Mode
from veritune.tuner.cli.output import print_table, say
from veritune.tuner.cli.run_results import KeyResult

_HEADINGS: dict[KeyStatus, str] = {
    "tuned": "tuned",
    "renewed": "renewed",
    "wrong": "wrong",
    "unchecked": "could not check",
    "unverified": "could not verify",
    "deferred": "left over by the budget",
    "unfinished": "cut short",
    "skipped": "skipped",
    "missed": "no entry for",
    "left": "left to Triton",
}
# What the table has in place of a winner.
_WITHOUT_A_WINNER: dict[KeyStatus, str] = {
    "deferred": "left over",
    "missed": "no entry",
    "left": "left to Triton",
    "single": "one config",
}
_VARIANTS = "sets of dtypes, layouts or flags"
_SHOWN_MISSES = 3  # for each kernel


def print_summary(keys: Sequence[KeyResult], events: Sequence[Event], mode: Mode) -> None:
    if not keys:
        say("veritune: no triton.autotune kernel was launched.")
        return
    kernels = counted(len(by_kernel(keys)), "autotuned kernel")
    totals = _check_totals(keys) if mode == "check" else _totals(keys)
    say(f"veritune: {kernels}; keys: {', '.join(f'{count} {label}' for label, count in totals.items())}.")
    for line in (*_details(keys), *notes(events)):
        say(f"  {line}")
    if mode != "check":
        _print_kernels(keys)
        for line in _advice(keys, mode):
            say(line)


def by_kernel(keys: Iterable[KeyResult]) -> dict[str, list[KeyResult]]:
    kernels = defaultdict(list)
    for key in keys:
        kernels[key.kernel].append(key)
    return kernels


def notes(events: Iterable[Event]) -> list[str]:
    kernels = defaultdict[str, dict[str, None]](dict)
    for event in (event for event in events if event.kind == "note"):
        kernels[event.text][event.kernel] = None
    return [f"note on {', '.join(names)}: {text}" for text, names in kernels.items()]


def _totals(keys: Sequence[KeyResult]) -> dict[str, int]:
    count = Counter(key.status for key in keys)
    totals = {
        "tuned": count["tuned"],
        "renewed": count["renewed"],
        "served": count["served"],
        "without an entry": count["missed"] + count["unverified"] + count["unfinished"],
        "left over": count["deferred"],
        "skipped": count["skipped"],
        "left to Triton": len({key.kernel for key in keys if key.status == "left"}),
    }
    return {label: n for label, n in totals.items() if n or label not in ("renewed", "left over", "skipped")}


def _check_totals(keys: Sequence[KeyResult]) -> dict[str, int]:
    count = Counter(key.status for key in keys)
    unchecked = len(keys) - count["passed"] - count["wrong"]
    return {"passed": count["passed"], "with a wrong config": count["wrong"], "not checked": unchecked}


def _details(keys: Sequence[KeyResult]) -> Iterator[str]:
    for status, heading in _HEADINGS.items():
        for kernel, own in by_kernel(keys).items():
            # A key that passed may still have configs or sizes that could not be checked.
            shown = [key for key in own if status in (key.status, "unchecked")]
            texts = Counter(text for key in shown for text in dict.fromkeys(key.texts.get(status, ())))
            is_by_key = status not in ("left", "skipped")
            said = [
                f"{text} (with {n} {_VARIANTS})" if n > 1 and is_by_key else text for text, n in texts.items()
            ]
            most = _SHOWN_MISSES if status == "missed" else len(said)
            yield from (f"{heading} {kernel}: {text or 'its one key'}" for text in said[:most])
            if len(said) > most:
                yield f"{heading} {kernel}: {len(said) - most} more keys"
        if status == "wrong":
            yield from _rejected(keys)


def _rejected(keys: Sequence[KeyResult]) -> Iterator[str]:
    """A config may win at one key and be rejected at another, so a kernel with several has them named."""
    for kernel, own in by_kernel(keys).items():
        shapes = defaultdict[str, dict[str, None]](dict)
        for key in own:
            for event in key.rejected:
                shapes[event.text][words(key.shape)] = None
        has_several = len({words(key.shape) for key in own}) > 1
        for text, at in shapes.items():
            where = f" At {'; '.join(at)}." if has_several else ""
            yield f"rejected {kernel}: {text.removesuffix('.')}.{where}"


def _print_kernels(keys: Sequence[KeyResult]) -> None:
    """It shows no gain: Triton would have run its own fastest config, and not the first."""
    kernels = by_kernel(keys)
    gpu_us = {kernel: sum(key.gpu_us or 0.0 for key in own) for kernel, own in kernels.items()}
    whole_us, rows = sum(gpu_us.values()), []
    for kernel in sorted(kernels, key=lambda kernel: -gpu_us[kernel]):
        own = kernels[kernel]
        share = f"{gpu_us[kernel] / whole_us:.1%}" if gpu_us[kernel] else "-"
        launches, seconds = sum(key.launches for key in own), sum(key.seconds for key in own)
        tuning = f"{seconds:.1f} s" if seconds else "-"
        rows.append([kernel, share, str(launches or "-"), _winners(own), _rejections(own), tuning])
    print_table(["kernel", "share", "launches", "winner", "rejected", "tuning"], rows, is_aside=True)
    say("Shares are of these kernels' GPU time, as launches times one launch. --profile sees all kernels.")


def _winners(keys: Sequence[KeyResult]) -> str:
    """The winner of the key with the most GPU time, and what the other keys have."""
    won = sorted((key for key in keys if key.winner is not None), key=lambda key: -(key.gpu_us or 0.0))
    others = len({key_of(key.winner or {}) for key in won}) - 1
    parts = [words(key.winner or {}) + (f" and {others} more" if others else "") for key in won[:1]]
    for status, count in Counter(key.status for key in keys if key.winner is None).items():
        parts.append(
            _WITHOUT_A_WINNER.get(status, status) + (f" ({counted(count, 'key')})" if len(keys) > 1 else "")
        )
    return "; ".join(parts)


def _rejections(keys: Sequence[KeyResult]) -> str:
    configs = {
        (key_of(e.facts["config"]), e.facts["status"]) for key in keys for e in key.rejected if e.facts
    }
    statuses = Counter(status for _, status in sorted(configs))
    return ", ".join(f"{count} {status}" for status, count in statuses.items()) or "-"


def _advice(keys: Sequence[KeyResult], mode: Mode) -> Iterator[str]:
    statuses = {key.status for key in keys}
    if statuses & {"missed", "deferred"}:
        yield "A key with no entry ran its first config that works, unchecked. Triton's choice may be faster."
    if "deferred" in statuses:
        is_stuck = not statuses & {"tuned", "renewed", "unverified"}
        larger = " No tune ended within this budget, so it may have to be larger." if is_stuck else ""
        yield f"Run the same command again to tune the keys that were left over.{larger}"
    elif "missed" in statuses and mode == "serve":
        yield "Run the same command with --tune to tune what has no entry."
    if untuned := [key for key in keys if key.seconds and key.status in ("unverified", "left")]:
        lead = "Without --tune, a key that could not be tuned runs its first config"
        if any(key.rejected for key in untuned):
            yield f"{lead}, which may be slower than Triton's choice, or be one that was rejected here."
        else:
            yield f"{lead}, which may be slower than Triton's choice."
            yield "To serve the winners and leave other keys to Triton, pass --tune --skip '*'."
