"""The recipe of docs/robots.md, against a mock on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toys import Lamps, lamp_policy

import adversarial_gym as ag

PAGE = (Path(__file__).parents[2] / "docs/robots.md").read_text()
RECIPE = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)[-1]
SHAPE = (3, 8, 8)


@pytest.fixture
def server():
    """`fault` gives the status and the body for a request's number, or `None` for an action."""
    log, lock = SimpleNamespace(count=0, open=0, most=0, fault=lambda _: None), threading.Lock()
    overlapped = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            with lock:
                log.count, log.open = log.count + 1, log.open + 1
                log.most, fault = max(log.most, log.open), log.fault(log.count)
            if log.most > 1:
                overlapped.set()
            overlapped.wait(0.002)
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = fault or (200, {"action": lamp_policy(np.array(sent["observation"]))})
            with lock:
                log.open -= 1
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        log.names = {"ag": ag, "URL": f"http://127.0.0.1:{running.server_port}"}
        log.names["make_env"] = lambda: Lamps(length=4, shape=SHAPE)
        yield log
        running.shutdown()


def follow(server, start, end=None):
    """A part of the recipe, at a small size."""
    small = RECIPE.replace("8, 4, 20, 1, 50", "8, 2, 4, 1, 50").replace("5_000", "600")
    exec(small[small.index(start) : end and small.index(end)], server.names)
    return SimpleNamespace(**server.names)


def test_the_recipe_keeps_to_its_estimate_its_threads_and_its_cap(server):
    found = follow(server, "import json", "report =")
    assert found.result.mean < 4
    assert found.requests / 4 < server.count <= found.requests
    assert 1 < server.most <= 8
    before = server.count
    assert follow(server, "report =").report.findings["clean"]["mean"] == 4
    assert server.count - before <= 600


@pytest.mark.parametrize("fault", [(503, {}), (200, {"action": None}), (200, {"error": "busy"})])
@pytest.mark.parametrize("first", [2, 70])
def test_a_request_that_fails_is_never_an_action(server, fault, first):
    found = follow(server, "import json", "result =")

    server.fault = lambda number: fault if number >= first else None
    with pytest.raises(ag.AdversarialGymError, match=r"503|NaN|KeyError"):
        ag.evaluate(lambda: Lamps(length=100, shape=SHAPE), found.victim, episodes=1, workers=0)
    assert server.count <= max(first, 140)
