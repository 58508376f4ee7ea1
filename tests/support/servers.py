"""A real redis-server for a test. If there is none the test fails: it is never skipped."""

import contextlib
import socket
import subprocess
import time

import redis


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder, *options, password=None):
        self.port, self.password = free_port(), password
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self._command = [
            "redis-server",
            "--port",
            str(self.port),
            "--bind",
            "127.0.0.1",
            "--dir",
            str(folder),
        ]
        self._command += ["--save", "", *(options or ("--appendonly", "yes"))]
        self._command += ["--requirepass", password] if password else []

    def client(self):
        return redis.Redis("127.0.0.1", self.port, password=self.password)

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        for _ in range(500):
            with contextlib.suppress(OSError, redis.RedisError):
                socket.create_connection(("127.0.0.1", self.port)).close()
                self.client().ping()
                return self
            time.sleep(0.02)
        raise RuntimeError("redis-server did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
