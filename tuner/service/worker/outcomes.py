"""From what a tuning process reports to what its job says."""

from veritune.storage.records import now
from veritune.storage.wording import redact_text
from veritune.tuner.jobs import results
from veritune.tuner.service.queue.models import Outcome, Progress
from veritune.tuner.service.queue.stored import Stored
from veritune.tuner.service.worker.messages import Ended

_MOST_CHARACTERS = 2000


def progress_of(step: results.Progress) -> Progress:
    best_us = step.best.time_us if step.best else None
    return Progress(
        stage=step.stage, done=step.done, expected=step.expected, rejected=step.rejected, best_us=best_us
    )


def ended_as(job: Stored, ended: Ended) -> Stored:
    result, over = ended.result, {"ended": now(), "claim": None}
    if result is None or result.winner is None or result.entry is None:
        why = str(ended.error or "It was interrupted.") if result is None else " ".join(result.notes)
        return job.becoming("failed", **over, error=_text(why))
    outcome = Outcome(
        winner=dict(result.winner),
        time_us=result.time_us,
        default_us=result.default_us,
        trials=len(result.trials),
        entry=result.entry.id,
        device=result.device,
        notes=[*map(_text, result.notes)],
    )
    return job.becoming("done", **over, result=outcome, scope=result.entry.scope, tuned=dict(result.shape))


def _text(text: str) -> str:
    return redact_text(text)[:_MOST_CHARACTERS].encode(errors="replace").decode()
