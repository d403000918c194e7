"""moto's S3 on loopback, behind a gateway that records requests and can answer them with 503."""

import contextlib
import os
import random
import socket
import subprocess
import sys

from tests.storage.gateway import Gateway
from tests.support import wait_for_port

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class S3Gateway(Gateway):
    """`before` is called with each request's method and path, and `requests` has those with its headers."""

    def __init__(self, emulator_port):
        super().__init__(emulator_port)
        self.failure_rate, self.failures, self.requests = 0.0, 0, []
        self.before, self.rng = lambda method, path: None, random.Random(0)

    def intercept(self, request, body):
        self.requests.append((request.command, request.path, {name.lower() for name in request.headers}))
        self.before(request.command, request.path)
        if self.rng.random() < self.failure_rate:
            self.failures += 1
            return 503, _SLOW_DOWN
        return None


@contextlib.contextmanager
def serve_s3(patched):
    """Start the servers, send every client of this process and of its children there, and yield the gateway."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with S3Gateway(port) as gateway, subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patched.delenv(name)
        settings = {"ENDPOINT_URL": f"http://127.0.0.1:{gateway.server_port}", "DEFAULT_REGION": "us-east-1"}
        settings |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
        for name, value in settings.items():
            patched.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()  # An earlier one has another server's address.
        try:
            wait_for_port(port, server)
            yield gateway
        finally:
            server.kill()
