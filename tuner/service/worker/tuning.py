"""What an executor does: it tunes orders on its device, and finds the misses that it could tune.

This is the only module of a worker that imports torch, or calls the code that tunes.
"""

import contextlib
import gc
import logging
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.misses import summed
from veritune.storage.records import Miss
from veritune.storage.retry import RetryingStore
from veritune.storage.selection import Selection
from veritune.storage.values import canonical, digest, key_of, words
from veritune.tuner import compilers
from veritune.tuner.budget import Budget
from veritune.tuner.compilers import one_line
from veritune.tuner.jobs import misses
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.rebuild import rebuild
from veritune.tuner.jobs.results import Interrupted, Progress, Result
from veritune.tuner.jobs.tune import run_tuning
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes import forkserver
from veritune.tuner.processes.device import DeviceProcesses, close_kept
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.service.orders import declaration_digest, order_of_miss
from veritune.tuner.service.queue.models import Order

log = logging.getLogger("veritune")

LOG_BYTES = 16 << 20
_OPTIONS = {"trials", "seconds", "timeout", "seed", "cache", "retune", "exhaustive", "space", "buckets"}
_MOST_SHAPES_OF_A_BUCKET = 32


class OrderTuner:
    """Tunes orders on one device, with these kernels and no others.

    `codes` has each kernel's fingerprint, and `needs_gpu` the kernels that this device cannot run.
    """

    def __init__(
        self, device: str | None, kernels: Mapping[str, Kernel], db: str | None, *, rides_out_outages: bool
    ) -> None:
        self._kernels, self._store, self._rides_out_outages = kernels, Database(db).store, rides_out_outages
        self.codes = {key: kernel.code.digest for key, kernel in self._kernels.items()}
        # A child opens the device, so that this process need not start CUDA.
        probe = DeviceProcesses(device, Budget())
        probe.close()
        self._torch_device, self.device = probe.device_name, probe.device
        self._had_started_cuda, self._has_memory_to_free = torch.cuda.is_initialized(), False
        used = (compiler for kernel in self._kernels.values() for compiler in kernel.code.compilers)
        self.compiler = compilers.version([compilers.EAGER, *used], on_cpu=self.device.is_cpu)
        self.needs_gpu = sorted(
            key for key, kernel in self._kernels.items() if self.device.is_cpu and kernel.code.builds_binaries
        )

    @property
    def holds_gpu(self) -> bool:
        """Whether a job has started CUDA in this process."""
        return torch.cuda.is_initialized() and not self._had_started_cuda

    def tune(self, key: str, order: Order, report: Callable[[Progress], None]) -> Result | None:
        """A result that the parent can unpickle, or None if the job was interrupted before it began."""
        kernel, self._has_memory_to_free = self._kernels[key], True
        workload = {**order.shape, "dtype": order.dtype} if order.call is None else self._call(kernel, order)
        options = Options(
            dtype=order.dtype if order.call is None and order.dtype != "float32" else None,
            device=self._torch_device,
            **order.model_dump(include=_OPTIONS),
            is_split_off=True,
            progress=lambda step: report(
                replace(step, shape=dict(step.shape), best=step.best and _plain(step.best))
            ),
        )
        try:
            result = self._run(kernel, workload, options)
        except Interrupted as interrupted:
            if not interrupted.results:
                return None
            [result] = interrupted.results
        winner = None if result.winner is None else dict(result.winner)
        notes = list(result.notes)
        if winner is None and key in self.needs_gpu:
            compiler = kernel.code.compilers[0]
            instead = f" or {compiler.interpreter.switch}" if compiler.interpreter else ""
            notes.append(f"{kernel.name} launches {compiler.title} kernels, which need a GPU{instead}.")
        if self.declares_otherwise(key, order):
            notes.append(
                "The worker's copy has another space, default or check than the submitted one. "
                "Give both the same code, restart the worker, and submit again."
            )
        return replace(result, winner=winner, notes=notes, trials=[*map(_plain, result.trials)], study=None)

    def declares_otherwise(self, key: str, order: Order) -> bool:
        """Whether its copy of the kernel has another space, default or check than the submitter's."""
        return order.declared not in (None, declaration_digest(self._kernels[key]))

    def find_misses(self, options: Mapping[str, Any]) -> list[dict[str, Order]]:
        """Orders for the misses, by the ids of their jobs. They are grouped by bucket, the most frequent
        first, because one shape's winner usually serves the others. A miss's `address` is never used."""
        database, buckets = Database(RetryingStore(self._store)), dict[Hashable, dict[str, Order]]()
        try:
            for missed in summed(database, Selection(device=self.device.name)):
                if not missed.is_tuned:
                    self._add_miss(buckets, missed.last, database, options)
        except DatabaseError as error:
            log.warning("The misses cannot be read. %s", error)
            return []
        return list(buckets.values())

    def can_open_device(self) -> bool:
        """Whether a new process can still open the device."""
        close_kept()
        try:
            DeviceProcesses(self._torch_device, Budget()).close()
        except Exception as error:
            log.warning("%s cannot be opened: %s", self._torch_device, one_line(error))
            return False
        return True

    def free_memory(self) -> None:
        """Gives back the GPU's memory. The fork server stays, so the next job costs only a fork."""
        if self._has_memory_to_free:
            self._has_memory_to_free = False
            close_kept()
            gc.collect()
            torch.cuda.empty_cache()

    def _run(self, kernel: Kernel, workload: object, options: Options) -> Result:
        if not self._rides_out_outages:
            return run_tuning(kernel, [workload], options, Database(self._store))[0]
        while True:
            store = RetryingStore(self._store)
            [result] = run_tuning(kernel, [workload], options, Database(store))
            store.write_again()
            # If waiting for the database used up the time limit, the job gets that time again.
            if result.winner is not None or store.stalled_s < (options.seconds or math.inf) / 4:
                return result
            options = replace(options, retune=False)

    def _call(self, kernel: Kernel, order: Order) -> object:
        """Rebuilds the real arguments that an order describes, as those of a miss are rebuilt."""
        lead, device = (
            f"The arguments of {order.title} cannot be made again",
            torch.device(self._torch_device),
        )
        try:
            call = rebuild(kernel.declaration, order.call, order.shape, order.dtype, device, order.arguments)
            query = kernel.query(call)
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else one_line(error)
            raise InputError(f"{lead}: {cause.rstrip('.')}.") from None
        has_same_layout = order.arguments in (None, query.scope.arguments)
        if key_of(query.shape) != key_of(order.shape) or not has_same_layout:
            raise InputError(
                f"{lead}: its arguments now make another layout, or the shape {words(query.shape)}."
            )
        return call

    def _add_miss(
        self,
        buckets: dict[Hashable, dict[str, Order]],
        miss: Miss,
        database: Database,
        options: Mapping[str, Any],
    ) -> None:
        kernel, device = self._kernels.get(miss.scope.kernel), self.device
        if kernel is None or miss.call is None or not misses.is_from(miss, device):
            return
        try:
            misses.expect_the_same_settings(kernel, miss)
            orders = buckets.get(bucket := misses.bucket_key(kernel, miss, options.get("buckets")), {})
            has_room = len(orders) < _MOST_SHAPES_OF_A_BUCKET
            if has_room and not misses.has_winner(database, kernel, miss, device):
                scope = misses.scope_here(kernel, miss, device)
                id = digest(canonical(["miss", scope.id, miss.shape]))[:16]
                buckets[bucket] = orders | {id: order_of_miss(kernel, miss, options)}
        except DatabaseError:
            raise
        except Exception as error:  # Anyone can record a miss, and the kernel's `where` may raise on it.
            log.debug("A miss of %s cannot be tuned: %s", kernel.name, error)


def rotate_log() -> None:
    """Between jobs, replaces the fork server if its log is full. The new one removes the oldest logs."""
    server = forkserver.current()
    with contextlib.suppress(FileNotFoundError):  # A log that was deleted would fill the disk unseen.
        if server.log.stat().st_size < LOG_BYTES:
            return
    close_kept()
    server.close()
    forkserver.prestart()


def _plain(trial: Trial) -> Trial:
    return replace(trial, config=dict(trial.config))
