"""Servers of chat models: `transformers serve` for the real thing, and a scripted one for what goes wrong."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(folder):
    """The URL and name under which `transformers serve` answers for this model."""
    folder, port = str(Path(folder).absolute()), free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1#{folder}"
        finally:
            server.kill()


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], request))
        found = self.server.script(request)
        if isinstance(found, int):
            return self.reply(found, {"error": f"No, {self.headers['Authorization']}"})
        message = {"role": "assistant", "content": found} if isinstance(found, str) else found
        choice = {"index": 0, "finish_reason": message.pop("end", "stop"), "message": message}
        self.reply(200, {"choices": [choice], "usage": {"completion_tokens": len(message["content"].split())}})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def scripted(script):
    """`script(request)` gives a text, a message or a status. `seen` holds each request after its key."""
    with _Server(("127.0.0.1", 0), Scripted) as running:
        running.models, running.seen, running.url = ["one"], [], f"http://127.0.0.1:{running.server_port}"
        running.script = script
        threading.Thread(target=running.serve_forever).start()
        try:
            yield running
        finally:
            running.shutdown()
