"""A small web server on loopback, for the faults that no real server shows on demand."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # One object serves all the requests of a connection, so the log keeps copies.
        self.server.log.append((self.command, self.path, self.headers, self.client_address))
        self.server.answer(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, breaks_off=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if breaks_off else body)
        self.close_connection = breaks_off

    def send_file(self, content, etag='"one"', ranges=True, breaks_off=False):
        """As a server of static files does."""
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.headers.get("If-Match", etag) != etag:
            self.reply(412)
        elif not (asked and ranges):
            self.reply(200, content, {"ETag": etag}, breaks_off)
        elif not (part := content[int(asked[1]) : int(asked[2]) + 1]):
            self.reply(416)
        else:
            span = f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(content)}"
            self.reply(206, part, {"ETag": etag, "Content-Range": span}, breaks_off)

    def hang_up(self):
        self.close_connection = True


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def handle_error(self, *_):
        """Clients hang up on replies that they do not want."""


@contextmanager
def web_server(answer):
    """Calls `answer` with each `Request`. The server has a `url`, and a `log` of method, path, headers and client."""
    with Server(("127.0.0.1", 0), Request) as server:
        server.answer, server.log, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
