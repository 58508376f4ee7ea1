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


def tls_server(folder, *options):
    """A server that also speaks TLS, on `tls_port`, and wants a client's certificate. Both sides use the
    self-signed `certificate` and its `key`."""
    certificate, key, port = str(folder / "cert.pem"), str(folder / "key.pem"), free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]
    server = RedisServer(folder, "--appendonly", "yes", "--tls-port", str(port), *files, *options)
    server.tls_port, server.certificate, server.key = port, certificate, key
    return server
