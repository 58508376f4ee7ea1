"""Having a child find out which arguments a launch writes, before any config is judged."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from veritune.storage.values import Config
from veritune.tuner.autotune.in_worker import WITH_HOOKS
from veritune.tuner.checking.roles import Role
from veritune.tuner.declare.call import Call
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.problems import make_problems
from veritune.tuner.jobs.standard import panel_of
from veritune.tuner.jobs.workloads import Workload, describe
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import rig_for

# When this many end their children and none has run, it is the call that cannot be moved to one.
_CRASHES = 3


@dataclass(frozen=True)
class Survey:
    """`roles` is None if no config ran. `failures` are the verdicts on those that did not."""

    roles: dict[str, Role] | None
    failures: list[tuple[Config, Verdict]]


def survey(kernel: Kernel, call: Call, updated: Collection[str], options: Options) -> Survey:
    """The binaries that this compiles are those that the job's vote needs next."""
    problems, device = make_problems(kernel, [call], options)
    stop, deadline = Stop(), time.monotonic() + (options.seconds or math.inf) / 3
    with rig_for(kernel, device, stop) as rig:
        [workload] = describe(kernel, problems, rig, options, stop)
        assert isinstance(workload, Workload)
        station, panel = workload.station, panel_of(workload)[: options.trials]
        station.order(panel, [None], stop)
        ran: list[Config] = []
        failures: list[tuple[Config, Verdict]] = []
        for config in panel:
            # A failure is not confirmed here: the job runs every config again, and does that.
            if (verdict := station.compile(config, None, stop)).ok:
                verdict = station.ask("rehearse", {**config, WITH_HOOKS: True}, stop=stop, configs=[config])
            if verdict.ok:
                ran.append(dict(config))
            else:
                failures.append((config, verdict))
            is_hopeless = not ran and sum(verdict.ends_child for _, verdict in failures) >= _CRASHES
            if is_hopeless or (len(ran) > 1 and time.monotonic() > deadline):
                break
        # Other values may send a kernel astray, if it reads them as addresses or waits for them.
        for poison in (True, False) if ran else ():
            verdict = station.ask("find_roles", ran, list(updated), poison, stop=stop, configs=ran)
            if verdict.ok:
                return Survey(verdict.value, failures)
        return Survey(None, [(config, verdict) for config in ran] + failures)
