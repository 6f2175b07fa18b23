"""Serves the small engine on the loopback address."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from endpoints import layouts
from endpoints.engine import Engine, Faults

# Requests that arrive within this time are one batch.
BATCH_SECONDS = 0.2


@contextmanager
def own_server(folder: Path, faults: Faults, layout: str) -> Iterator[str]:
    engine, lock = Engine(folder, faults), threading.Lock()
    arrivals: list[float] = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            pass

        def answer(self, status: int, body: layouts.Json) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self) -> None:
            self.answer(200 if self.path == "/v1/models" else 404, {"data": [{"id": "own"}]})

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not self.path.endswith("completions"):
                return self.answer(404, {})
            arrivals.append(arrived := time.monotonic())
            time.sleep(BATCH_SECONDS if "batch" in faults.offsets else 0)
            is_batched = sum(abs(arrived - other) < BATCH_SECONDS for other in arrivals) > 1
            try:
                with lock:
                    ids, samples = engine.encode(request), request["temperature"] > 0
                    done = engine.complete(ids, request["max_tokens"], samples, is_batched)
                    self.answer(200, getattr(layouts, layout)(request, done, engine.tokenizer))
            except ValueError as error:
                self.answer(400, {"error": {"message": str(error)}})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
