"""What every worker does for the whole queue: it finds the jobs of dead workers, and those nobody can run."""

import logging
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

import redis

from veritune.storage.records import now
from veritune.tuner.service.queue import pids
from veritune.tuner.service.queue.board import Board, as_id
from veritune.tuner.service.queue.models import Worker
from veritune.tuner.service.queue.routing import Lane, obstacle
from veritune.tuner.service.queue.stored import Stored
from veritune.tuner.service.worker.claims import after_death, put_back

log = logging.getLogger("veritune")

_BATCH = 200
_START_S = 300


class Rounds:
    """Nobody is given up for gone at first sight: after a restart of Redis, every lease looks expired."""

    def __init__(self, board: Board, lease_s: float) -> None:
        self._board, self._lease_s = board, lease_s
        self.failed: list[Stored] = []  # For the worker to report.
        self.forget()

    def forget(self) -> None:
        self._unleased: dict[str, float] = {}
        self._unserved: dict[str, float] = {}

    def rescue(self, me: Worker) -> dict[str, bytes | None]:
        """Puts orphans back. Gives the leases of the other running jobs that this worker could take over."""
        board = self._board
        ids = [id for id in board.ids("running") if id != me.job]
        leases = dict(zip(ids, board.each("get", [board.key("lease", id) for id in ids]), strict=True))
        self._unleased = {id: self._unleased.get(id, time.monotonic()) for id in ids if not leases[id]}
        others = {}
        for id, job in zip(ids, board.read(ids), strict=True):
            is_expired = time.monotonic() - self._unleased.get(id, float("inf")) > self._lease_s / 5
            if job is None or job.order is None or job.status != "running":
                self._settle(id, job, me, is_expired)
            elif is_expired or job.state.worker == me.name or pids.is_known_dead(job.state.process):
                self._settle(id, job, me, is_expired and not pids.is_known_dead(job.state.process))
            elif Lane.of(job.order).suits(me):
                others[id] = leases[id]
        return others

    def refuse(self, me: Worker, *, at_once: bool = False) -> bool:
        """Fails the jobs for this worker's device that no live worker can run. Says if any still wait."""
        board = self._board
        names = board.lanes()
        lengths = dict(zip(names, board.each("llen", [board.key("queue", n) for n in names]), strict=True))
        lanes = {name: lane for name in names if lengths[name] and (lane := Lane.named(name))}
        near = [name for name, lane in lanes.items() if lane.is_on(me) and not lane.suits(me)]
        workers = [me, *board.workers()] if near else []
        unserved = [name for name in near if not any(map(lanes[name].suits, workers))]
        self._unserved = {name: self._unserved.get(name, time.monotonic()) for name in unserved}
        if not any(map(_may_yet_start, workers)):
            for name, since in list(self._unserved.items()):
                if at_once or time.monotonic() - since > self._lease_s:
                    self._fail_some(name, workers)
        return bool(unserved)

    def tidy(self) -> None:
        """Drops the names of empty lanes and of dead workers."""
        board = self._board
        names = [name.decode(errors="replace") for name in board.redis.smembers(board.key("fleet"))]
        members = [("fleet", name, board.key("fleet", name)) for name in names]
        members += [("queues", key := board.key("queue", name), key) for name in board.lanes()]
        exist = board.each("exists", [key for _, _, key in members])
        for (index, member, key), exists in zip(members, exist, strict=True):
            if not exists:
                with suppress(redis.WatchError), board.redis.pipeline() as transaction:
                    transaction.watch(key)
                    if not transaction.exists(key):
                        transaction.multi()
                        transaction.srem(board.key(index), member).execute()

    def _settle(self, id: str, seen: Stored | None, me: Worker, is_expired: bool) -> None:
        board = self._board

        def decide(transaction: Any, found: list[Stored | None]) -> Stored | None:
            """Gives what became of a dead worker's job."""
            [job] = found
            if job != seen or (is_expired and board.redis.exists(board.key("lease", id))):
                return None
            transaction.zrem(board.registry("running"), id)
            if job is not None and job.order is None:
                board.write(transaction, job, job.becoming("failed", ended=now()))
            elif job is not None and job.status == "running" and job.state.worker == me.name:
                board.write(transaction, job, put_back(job, is_attempt=False))  # Redis lost how it ended.
            elif job is not None and job.status == "running":
                return board.write(transaction, job, after_death(job, f"its worker {job.state.worker} died"))
            return None

        if (orphan := board.change([id], decide)) and orphan.status == "failed":
            self.failed.append(orphan)
        elif orphan and seen:
            log.warning("The worker %s is gone, so %s goes back to the queue.", seen.state.worker, id)

    def _fail_some(self, lane: str, workers: list[Worker]) -> None:
        board, key = self._board, self._board.key("queue", lane)
        raws = board.redis.lrange(key, 0, _BATCH - 1)

        def decide(transaction: Any, found: list[Stored | None]) -> list[Stored]:
            failed = []
            for raw in raws:
                transaction.lrem(key, 1, raw)
            for job in (job for job in found if job and job.status == "queued"):
                error = obstacle(job.order, workers) if job.order else job.fault
                if error is None or (job.order and Lane.of(job.order).name != lane):
                    board.write(transaction, job, job)  # Into the lane where it belongs.
                else:
                    failed.append(
                        board.write(transaction, job, job.becoming("failed", error=error, ended=now()))
                    )
            return failed

        self.failed += board.change([as_id(raw) or "-" for raw in raws] or ["-"], decide)


def _may_yet_start(worker: Worker) -> bool:
    """One that hangs as it imports its kernels is not waited for. Both times are by its own clock."""
    try:
        began, last = (datetime.fromisoformat(text or "") for text in (worker.started, worker.heartbeat))
        return worker.state == "starting" and (last - began).total_seconds() < _START_S
    except (ValueError, TypeError):
        return worker.state == "starting"
