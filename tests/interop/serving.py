"""Runs `relume serve` for as long as a test does."""

import os
import re
import signal
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from support import FIXTURES, Case, model

TOKENIZER = ["--tokenizer", FIXTURES / "spiece.model"]


@dataclass
class Server:
    process: subprocess.Popen[str]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def metric(self, name: str) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            found = re.search(f"^{re.escape(name)} (.*)", reply.read().decode(), re.MULTILINE)
        return float(found[1]) if found else 0


@contextmanager
def running(*words: object) -> Iterator[Server]:
    """Also checks that the server stops cleanly when asked to, and never panicked."""
    command = [os.environ["RELUME"], "serve", *map(str, words), "--port", "0", "--quiet"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            said = ""
            while not (address := re.search(r"at http://127.0.0.1:(\d+)\n", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield Server(process, int(address[1]))
            process.send_signal(signal.SIGTERM)
            said = process.communicate(timeout=60)[1]
            assert process.returncode == 0 and "panicked" not in said, said
        finally:
            process.kill()


class ServerCase(Case):
    def serve(self, case: str, *flags: object) -> Server:
        return self.enterContext(running(model(case), *TOKENIZER, *flags))
