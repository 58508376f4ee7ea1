"""Tuning orders on one device, with the kernels that the operator allowed."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.records import Miss
from veritune.storage.values import key_of, words
from veritune.tuner import compilers
from veritune.tuner.compilers import one_line
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Interrupted, Progress, Result
from veritune.tuner.jobs.sketched import rebuild
from veritune.tuner.jobs.tuning import run_tuning
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope.arguments import make_scope
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.service.fleet.patient import PatientStore
from veritune.tuner.service.orders import declared
from veritune.tuner.service.queue.models import DECLARED_OTHERWISE, Order
from veritune.tuner.service.worker.messages import Misses, Ready, Setup, Tune
from veritune.tuner.service.worker.missed import missed_orders
from veritune.tuner.workers import rig, spawner
from veritune.tuner.workers.process import Stop

log = logging.getLogger("veritune")

_OPTIONS = {"trials", "seconds", "timeout", "seed", "cache", "retune", "exhaustive"}
LOG_BYTES = 16 << 20


class Workshop:
    def __init__(self, device: str | None, setup: Setup) -> None:
        self._kernels, self._setup, self._store = _loaded(setup), setup, Database(setup.db).store
        codes = {key: kernel.code.digest for key, kernel in self._kernels.items()}
        probe = rig.Rig(device, Stop())  # So that this process need not start CUDA to learn its device.
        probe.close()
        self._device, self._kind = probe.device_name, probe.device
        self._had_gpu, self._is_rested = torch.cuda.is_initialized(), True
        kind = probe.device
        needs_gpu = sorted(
            key for key, kernel in self._kernels.items() if kind.is_cpu and kernel.code.builds_binaries
        )
        self.ready = Ready(
            kind.name, kind.arch, kind.is_gpu, compilers.version(on_cpu=kind.is_cpu), codes, needs_gpu
        )

    @property
    def holds_gpu(self) -> bool:
        return torch.cuda.is_initialized() and not self._had_gpu

    def tune(self, request: Tune, tell: Callable[[Progress], None]) -> Result | None:
        """None if it was interrupted before it had begun."""
        kernel, order, self._is_rested = self._kernels[request.kernel], request.order, False
        os.environ["VERITUNE_BUCKETS"] = order.buckets or ""
        workload = {**order.shape, "dtype": order.dtype} if order.call is None else self._call(kernel, order)
        options = Options(
            dtype=order.dtype if order.call is None and order.dtype != "float32" else None,
            device=self._device,
            **order.model_dump(include=_OPTIONS),
            progress=lambda step: tell(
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
        if winner is None and request.kernel in self.ready.needs_gpu:
            compiler = kernel.code.compilers[0]
            instead = f" or {compiler.interpreter.switch}" if compiler.interpreter else ""
            notes.append(f"{kernel.name} launches {compiler.title} kernels, which need a GPU{instead}.")
        if order.declared not in (None, declared(kernel)):
            notes.append(DECLARED_OTHERWISE)
        return replace(result, winner=winner, notes=notes, trials=[*map(_plain, result.trials)], study=None)

    def misses(self, options: Mapping[str, Any]) -> Misses:
        os.environ["VERITUNE_BUCKETS"] = options.get("buckets") or ""
        try:
            return Misses(
                missed_orders(Database(PatientStore(self._store)), self._kernels, self._kind, options)
            )
        except DatabaseError as error:
            log.warning("The misses cannot be read. %s", error)
            return Misses([])

    def has_device(self) -> bool:
        """Whether a new process can still open it."""
        rig.close_kept()
        try:
            rig.Rig(self._device, Stop()).close()
        except Exception as error:
            log.warning("%s cannot be opened: %s", self._device, one_line(error))
            return False
        return True

    def rest(self) -> None:
        """Gives back the GPU's memory. The fork server stays, so the next job costs only a fork."""
        if not self._is_rested:
            self._is_rested = True
            rig.close_kept()
            gc.collect()
            torch.cuda.empty_cache()

    def _run(self, kernel: Kernel, workload: object, options: Options) -> Result:
        if not self._setup.rides_out_outages:
            return run_tuning(kernel, [workload], options, Database(self._store))[0]
        while True:
            store = PatientStore(self._store)
            [result] = run_tuning(kernel, [workload], options, Database(store))
            store.write_again()
            # A limit that was spent on waiting for the database is given again.
            if result.winner is not None or store.stalled_s < (options.seconds or float("inf")) / 4:
                return result
            options = replace(options, retune=False)

    def _call(self, kernel: Kernel, order: Order) -> object:
        scope = make_scope(kernel.name, kernel.code, self._kind, {}).model_copy(update={"dtype": order.dtype})
        miss = Miss(scope=scope, shape=order.shape, call=order.call, counter="0" * 32, count=1)
        try:
            call = rebuild(kernel.declaration, miss, torch.device(self._device))
            question = kernel._question(call)
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else one_line(error)
            raise InputError(
                f"The call of {order.title} cannot be made again: {cause.rstrip('.')}."
            ) from None
        if key_of(question.shape) != key_of(order.shape) or order.arguments not in (
            None,
            question.scope.arguments,
        ):
            raise InputError(
                f"The call of {order.title} cannot be made again: its arguments now make another layout, or "
                f"the shape {words(question.shape)}."
            )
        return call


def turn_log_over() -> None:
    """Between jobs. A log lasts as long as its fork server, and starting one removes the oldest logs."""
    server = spawner.current()
    with contextlib.suppress(FileNotFoundError):  # One that was removed would fill the disk unseen.
        if server.log.stat().st_size < LOG_BYTES:
            return
    rig.close_kept()
    server.close()
    spawner.prestart()


def _loaded(setup: Setup) -> dict[str, Kernel]:
    """As in a job's children, a module that tunes or submits as it is imported must not do so here."""
    os.environ["VERITUNE_CHILD"] = "1"
    try:
        return dict(setup.load())
    finally:
        del os.environ["VERITUNE_CHILD"]


def _plain(trial: Trial) -> Trial:
    return replace(trial, config=dict(trial.config))
