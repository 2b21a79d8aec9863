"""A local chat server that misbehaves on request, for what real servers do too rarely to test."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chunk(content=None, finish_reason=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish_reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": tokens}}


ANSWER = [chunk(""), chunk("one two"), chunk(" three"), chunk(None, "length"), usage(3)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.start(200)
        self.wfile.write(
            json.dumps({"data": [{"id": "m", "owned_by": self.server.owner}]}).encode()
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        events = self.server.script(body)
        if isinstance(events, int):
            self.start(events)
            self.wfile.write(b"the prompt is too long")
            return
        with suppress(ConnectionError):
            self.start(200)
            for event in events:
                data = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"data: {data}\r\n\r\n".encode())

    def start(self, status):
        self.send_response(status)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def chat_server(script=lambda body: ANSWER, owner="sglang"):
    """`script` maps a request to its events, or to an HTTP status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.owner, server.requests = script, owner, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
