"""A real server, on loopback."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"
        settings = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **settings)
        self.ollama = ollama.Client(self.url, headers={"authorization": "Bearer secret"})

    def send(self, path, body=None, headers=(), method=None):
        """Gives the connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        return connection

    def call(self, *request, **options):
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, *request, **options):
        response = self.call(*request, **options)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def metric(self, name, **labels):
        text = self.call("/metrics", headers={"x-api-key": "secret"}).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextlib.contextmanager
def serve(model, *flags, launcher=(), fails=False):
    command = [sys.executable, "-m", "foveal", "serve", model, "--port", 0, "--threads", 1, *flags]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen(list(map(str, [*launcher, *command])), stderr=file)
        try:
            until(lambda: "listening" in log.read_text() or process.poll() is not None)
            address = re.search(r"listening on http://127.0.0.1:(\d+)", log.read_text())
            assert address, log.read_text()
            yield Server(process, int(address[1]), log)
            assert fails or "Traceback" not in log.read_text(), log.read_text()
        finally:
            # A launcher has to live long enough to kill its ranks.
            process.send_signal(signal.SIGTERM if launcher else signal.SIGKILL)
            process.wait()
