"""An HTTP proxy on loopback, which lets a test watch and refuse the requests to a bucket's emulator."""

import contextlib
import http.client
import http.server
import threading


class Gateway(http.server.ThreadingHTTPServer):
    """Serves while entered. A subclass's `intercept` returns a status and a body, or None to forward the request."""

    request_queue_size = 256

    def __init__(self, emulator_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.emulator_port = emulator_port
        self.lock = threading.Lock()  # A bucket checks a condition and writes in one step, and an emulator may not.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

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
        if refusal := gateway.intercept(self, body):
            (status, content), headers = refusal, {}
        else:
            given = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection = http.client.HTTPConnection("127.0.0.1", gateway.emulator_port)
            with gateway.lock, contextlib.closing(connection):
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

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = forward
