"""What `veritune run --profile` prints: a program's kernels by their time, and what can be done for each."""

import re
from collections import Counter
from collections.abc import Sequence

from veritune.storage.wording import counted, duration
from veritune.tuner.autotune import event_log
from veritune.tuner.autotune.event_log import Event
from veritune.tuner.cli.output import print_table, say
from veritune.tuner.cli.run_results import KeyResult
from veritune.tuner.cli.run_summary import notes

# Each state that a kernel can be in, with what to do next.
_NEXT = {
    "tuned": "Nothing to do.",
    "could be tuned": "Run `veritune run --tune -- COMMAND`. Keys with no entry ran their first config.",
    "could be tuned: vt.tunable": "Run it once without --profile, and then `veritune tune --misses`.",
    "out of reach: one config": "Give its autotuner more configs.",
    "out of reach: left to Triton": "`veritune run -- COMMAND` says why.",
    "out of reach: plain triton.jit": "Put @vt.autotune above it, with a few configs.",
    "out of reach: Inductor": 'Try torch.compile(mode="max-autotune").',
    "out of reach: a library": "To replace one, declare a kernel with vt.tunable and tune that.",
}
_INDUCTOR = re.compile(r"triton_($|(poi|red|per|tem|for|spl|unk)_)")
_SHOWN_OUT_OF_REACH = 30  # Kernels that veritune can tune are all shown.
_NAME_WIDTH = 80  # A C++ kernel's name can fill a screen.


def print_profile(keys: Sequence[KeyResult], events: Sequence[Event]) -> None:
    launches, nanoseconds = Counter[str](), Counter[str]()
    profiled = [event for event in events if event.kind == "profiled"]
    for event in profiled:
        count, took = event_log.read_tally(event.facts["tally"])
        launches[event.kernel] += count
        nanoseconds[event.kernel] += took
    if total := nanoseconds.total():
        where = "in Triton's interpreter" if profiled[0].facts["is_interpreted"] else "of GPU time"
        say(f"veritune: {counted(len(launches), 'kernel')} took {duration(total / 1e3)} {where}.")
        _print_kernels(launches, nanoseconds, {name: _state(name, keys, events) for name in launches})
    else:
        say("veritune: no kernel was seen, on a GPU or in Triton's interpreter.")
    for line in notes(events):
        say(line)


def _print_kernels(launches: Counter[str], nanoseconds: Counter[str], states: dict[str, str]) -> None:
    def row(title: str, names: Sequence[str], state: str) -> list[str]:
        took, count = sum(nanoseconds[name] for name in names), sum(launches[name] for name in names)
        return [title, f"{took / nanoseconds.total():.1%}", duration(took / 1e3), str(count), state]

    ranked = [name for name, _ in nanoseconds.most_common()]
    hidden = [name for name in ranked if states[name].startswith("out of reach")][_SHOWN_OUT_OF_REACH:]
    rows = [row(name[:_NAME_WIDTH], [name], states[name]) for name in ranked if name not in hidden]
    rows += [row(f"{len(hidden)} more", hidden, "out of reach")] if hidden else []
    print_table(["kernel", "share", "time", "launches", "state"], rows, is_aside=True)
    for state, advice in _NEXT.items():
        if took := sum(nanoseconds[name] for name in ranked if states[name] == state):
            say(f"{took / nanoseconds.total():.1%} {state}. {advice}")


def _state(name: str, keys: Sequence[KeyResult], events: Sequence[Event]) -> str:
    statuses = {key.status for key in keys if (key.binary or key.kernel) == name}
    loads = [event.facts for event in events if event.kind == "jit" and event.kernel == name]
    misses = [facts["is_miss"] for facts in loads if facts]
    if "missed" in statuses:
        return "could be tuned"
    if any(misses):
        return "could be tuned: vt.tunable"
    if "left" in statuses:
        return "out of reach: left to Triton"
    if "served" in statuses or misses:
        return "tuned"
    if statuses:
        return "out of reach: one config"
    if _INDUCTOR.match(name):
        return "out of reach: Inductor"
    return "out of reach: plain triton.jit" if loads else "out of reach: a library"
