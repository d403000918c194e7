"""moto's S3 on loopback, behind a gateway that records requests and can answer them with 503."""

import contextlib
import http.client
import http.server
import os
import random
import socket
import subprocess
import sys
import threading

from tests.support import wait_for_port

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Gateway(http.server.ThreadingHTTPServer):
    """`before` is called with each request's method and path, and `requests` has those with its headers."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.failure_rate, self.failures, self.requests = port, 0.0, 0, []
        self.before, self.rng = lambda method, path: None, random.Random(0)
        self.lock = threading.Lock()  # S3 checks a condition and writes in one step, and moto's threads do not.

    def handle_error(self, request, address):
        pass  # A client has been killed.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self):
        gateway, size = self.server, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError
        gateway.requests.append((self.command, self.path, {name.lower() for name in self.headers}))
        gateway.before(self.command, self.path)
        if gateway.rng.random() < gateway.failure_rate:
            gateway.failures += 1
            status, headers, content = 503, {"Content-Length": len(_SLOW_DOWN)}, _SLOW_DOWN
        else:
            given = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            with gateway.lock, contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection:
                connection.request(self.command, self.path, body, given)
                response = connection.getresponse()
                status, headers, content = response.status, dict(response.headers), response.read()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            if name not in ("Connection", "Transfer-Encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = forward


@contextlib.contextmanager
def serve_s3(patched):
    """Start the servers, send every client of this process and of its children there, and yield the gateway."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with Gateway(port) as gateway, subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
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
            gateway.shutdown()
