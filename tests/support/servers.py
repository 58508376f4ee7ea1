"""A real redis-server for a test. If there is none the test fails: it is never skipped."""

import contextlib
import select
import socket
import socketserver
import subprocess
import threading
import time

import redis
from programs import wait_for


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


class Failover(socketserver.ThreadingTCPServer):
    """A replica for a running server, and a `url` that leads to either, as a name in DNS would.

    Connections that are open stay with the server that they reached.
    """

    daemon_threads, block_on_close = True, False

    def __init__(self, old, folder):
        super().__init__(("127.0.0.1", 0), None)
        folder.mkdir()
        self.old = self._target = old
        self.new = RedisServer(folder, "--appendonly", "yes", "--replicaof", "127.0.0.1", str(old.port))
        self.url = f"redis://127.0.0.1:{self.server_address[1]}"

    def promote(self):
        """Swaps the roles, and loses no write."""
        wait_for(lambda: self.old.client().info("replication").get("slave0", {}).get("state") == "online")
        self.old.client().execute_command("FAILOVER", "TO", "127.0.0.1", self.new.port)
        wait_for(lambda: self.old.client().info("replication").get("master_link_status") == "up")

    def redirect(self):
        self._target = self.new

    def finish_request(self, client, _):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._target.port)) as server,
        ):
            other = {client: server, server: client}
            while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)

    def __enter__(self):
        self.old.client().config_set("repl-diskless-sync-delay", 0)
        self.new.start()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.new.stop()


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
