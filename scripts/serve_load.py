"""An open-loop HTTP load. Requests are due at random times whatever the server does, and a request's latency
counts from when it was due, so a stall shows in every request that it delayed."""

import collections
import itertools
import random
import select
import socket
import time
from dataclasses import dataclass, field

CONNECTIONS = 128


@dataclass
class Outcome:
    rate: float
    latencies: list[float] = field(default_factory=list)
    errors: int = 0
    cpu_us: float = 0.0
    starved: float = 0.0

    def ms(self, share):
        ordered = sorted(self.latencies) or [float("inf")]
        return ordered[min(int(share * len(ordered)), len(ordered) - 1)] * 1e3

    def __str__(self):
        spread = ", ".join(f"p{share * 100:g} {self.ms(share):.1f}" for share in (0.5, 0.9, 0.99, 0.999))
        return (
            f"{self.rate:,.0f}/s: {len(self.latencies):,} answers, {self.errors} errors; {spread}, "
            f"max {self.ms(1):.1f} ms; {self.starved:.0%} of the time waiting for a core; "
            f"{self.cpu_us:.0f} us of the server's CPU each"
        )


def request(path):
    return f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()


def offer(port, questions, rate, seconds, grace_s):
    """`questions` yields a request, the status that it must get, and bytes that the body must hold.

    An error is any other answer, a broken connection, or no answer by `grace_s` after the end.
    """
    chance, outcome = random.Random(0), Outcome(rate)
    gaps = (chance.expovariate(rate) for _ in range(round(rate * seconds)))
    waiting = collections.deque(zip(itertools.accumulate(gaps), questions, strict=False))
    idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTIONS)]
    everyone, busy, start = idle[:], {}, time.perf_counter()
    while (waiting or busy) and (now := time.perf_counter() - start) < seconds + grace_s:
        while waiting and idle and waiting[0][0] <= now:
            due, (text, status, content) = waiting.popleft()
            (connection := idle.pop()).sendall(text)
            busy[connection] = due, status, content, bytearray()
        pause = max(waiting[0][0] - (time.perf_counter() - start), 0) if waiting and idle else 0.1
        for connection in select.select(busy, [], [], pause)[0]:
            due, status, content, received = busy[connection]
            try:
                data = connection.recv(1 << 16)
            except OSError:
                data = b""
            received += data
            if not data:
                outcome.errors += 1
                del busy[connection]
            elif _is_whole(received):
                outcome.latencies.append(time.perf_counter() - start - due)
                outcome.errors += int(received[9:12]) != status or content not in received
                del busy[connection]
                idle.append(connection)
    outcome.errors += len(waiting) + len(busy)
    for connection in everyone:
        connection.close()
    return outcome


def _is_whole(answer):
    head, is_past_it, body = answer.partition(b"\r\n\r\n")
    return is_past_it and len(body) >= int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
