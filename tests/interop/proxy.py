"""A proxy on loopback that fails on request, in the ways in which real ones do."""

import http.client
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from serving import Server

EVENT = b'data: {"choices": [{"text": "line\\n"}]}\n\n'


class Proxy(ThreadingHTTPServer):
    server: Server
    fault: str | None = None
    """What it does with the requests under /v1/: see `Handler.fail`."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(ConnectionError):
            if self.server.fault and self.path.startswith("/v1/"):
                return self.fail(self.server.fault)
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.server.port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                self.reply(reply.status, reply.headers["Content-Type"], reply.read())

    do_POST = do_GET

    def fail(self, fault: str) -> None:
        """One that is "down" says nothing. A "closed" stream ends as HTTP allows, and a "cut" one does not."""
        if fault in ("502", "login"):
            self.reply(502 if fault == "502" else 200, "text/html", b"<h1>Sorry</h1>")
        elif fault != "down":
            self.reply(200, "text/event-stream", EVENT, 9999 if fault == "cut" else None)
            time.sleep(0.2)
        while fault == "endless":
            self.wfile.write(EVENT)
            time.sleep(0.01)

    def reply(self, status: int, kind: str, body: bytes, length: int | None = None) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        if length:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def proxy_to(server: Server) -> Iterator[Proxy]:
    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        proxy.server = server
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
