"""The workers of one command: a thread for each device, and the signals that stop them."""

import logging
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from veritune.tuner.service.queue.redis_queue import RedisQueue
from veritune.tuner.service.worker.device_worker import DeviceWorker
from veritune.tuner.service.worker.slots import Slot
from veritune.tuner.service.worker.terms import Terms

log = logging.getLogger("veritune")


def run_workers(queue: RedisQueue, slots: Sequence[Slot], terms: Terms) -> None:
    """A device that cannot start stops them all. One that fails later leaves the others at work."""
    workers = [DeviceWorker(queue, slot, terms) for slot in slots]

    def run(worker: DeviceWorker) -> None:
        try:
            worker.run()
        except Exception as error:
            if worker.me.state == "starting":
                terms.stop.set()
            elif len(workers) > 1:
                log.warning("The worker of %s has ended: %s", worker.me.slot, error)
            raise

    stops = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(number, lambda *_: terms.stop.set()) for number in stops]
    try:
        with ThreadPoolExecutor(len(workers), "veritune-worker") as threads:
            futures = [threads.submit(run, worker) for worker in workers]
            while wait(futures, timeout=0.1).not_done:
                pass  # In short waits, so that signals are heard.
    finally:
        for number, handler in zip(stops, before, strict=True):
            signal.signal(number, handler)
    for future in futures:
        future.result()
