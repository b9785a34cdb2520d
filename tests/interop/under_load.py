"""A soak: ten thousand mixed, malformed and abandoned requests leave a server answering, in the memory that it had."""

import http.client
import json
import random
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from openpi_client import msgpack_numpy
from websockets.sync.client import connect

from serving import Server, ServerCase

REQUESTS, ROUNDS, CLIENTS = 10_000, 10, 12
# What may be added after the second round, by which caches and buffers have filled: 500 bytes a request.
GROWTH = 4 << 20
WORDS = ["the", "kirja", "on", "uusi", "ja", "sininen", "hei", "talo", "ä", "😀"]

Asker = Callable[[Server, random.Random], object]


def post(server: Server, path: str, body: bytes) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    try:
        connection.request("POST", path, body)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def damaged(body: bytes, draw: random.Random) -> bytes:
    at = draw.randrange(len(body))
    return body[:at] + draw.randbytes(draw.randrange(3)) + body[at + draw.randrange(1, 4) :]


def exchange(server: Server, draw: random.Random, path: str, request: dict[str, object]) -> object:
    """Sends a request whole, damaged, too large, or only to leave."""
    body, manner = json.dumps(request).encode(), draw.random()
    if manner < 0.5:
        status = post(server, path, body)[0]
        assert status == 200, (status, request)
        return "answered"
    if manner < 0.75:
        status = post(server, path, damaged(body, draw) if manner < 0.73 else body.ljust(200_000))[0]
        assert status in (200, 400, 413), (status, request)
        return status
    whole = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as stream:
        stream.sendall(whole if manner < 0.92 else damaged(whole, draw)[: draw.randrange(len(whole))])
        if manner < 0.85:
            stream.recv(1)
    return "abandoned"


def ask_for_text(server: Server, draw: random.Random) -> object:
    text = " ".join(["hei", *draw.choices(WORDS, k=draw.randrange(8))])
    common = {"max_tokens": draw.randrange(1, 24), "stream": draw.random() < 0.5, "n": draw.choice([1, 1, 1, 3])}
    requests: list[tuple[str, dict[str, object]]] = [
        ("/v1/completions", {"prompt": text, **common}),
        ("/v1/completions", {"prompt": [text, "hei"], "logprobs": 2, "temperature": 0.8, "stop": "ja", **common}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **common}),
        ("/v1/embeddings", {"input": [text, "hei"]}),
    ]
    return exchange(server, draw, *draw.choice(requests))


def ask_for_actions(server: Server, draw: random.Random) -> object:
    image, prompt = np.full((draw.randrange(1, 9), 8, 3), 7, np.uint8), draw.choice(WORDS[:3])
    if draw.random() < 0.5:
        return exchange(server, draw, "/act", {"image": image.tolist(), "instruction": prompt})
    message = msgpack_numpy.packb({"image": image, "prompt": prompt})
    with connect(f"ws://127.0.0.1:{server.port}") as link:
        link.recv()
        link.send(damaged(message, draw) if draw.random() < 0.3 else message)
        return type(link.recv(120)).__name__ if draw.random() < 0.7 else "abandoned"


def resident(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0])


class Soak(ServerCase):
    def soak(self, server: Server, ask: Asker, path: str, probe: dict[str, object]) -> None:
        def answer() -> object:
            reply = json.loads(post(server, path, json.dumps(probe).encode())[1])
            return reply.get("choices") or reply["__numpy__"]

        before, outcomes, memory = answer(), Counter[object](), []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for seeds in np.arange(REQUESTS).reshape(ROUNDS, -1).tolist():
                outcomes.update(clients.map(lambda seed: ask(server, random.Random(seed)), seeds))
                deadline = time.monotonic() + 60
                while server.metric("relume_answers_running") + server.metric("relume_answers_waiting") > 0:
                    self.assertLess(time.monotonic(), deadline)
                memory.append(resident(server))
        print(dict(outcomes), "MiB:", *(f"{size / 2**20:.1f}" for size in memory), file=sys.stderr)
        self.assertEqual(answer(), before)
        self.assertLess(min(memory[-2:]) - max(memory[:2]), GROWTH)

    def test_language_models(self) -> None:
        for case, flags in [
            ("t5-hf-v10-bin", []),
            ("phi-gguf-fused", ["--set", "context=256", "--lookup"]),
            ("rwkv6-pth", ["--lookup"]),
        ]:
            with self.subTest(case):
                server = self.serve(case, "--max-body", 100_000, "--threads", 1, *flags)
                self.soak(server, ask_for_text, "/v1/completions", {"prompt": "the kirja", "max_tokens": 9})
                self.assertGreater(server.metric('relume_answers_total{end="abandoned"}'), 0)

    def test_a_policy(self) -> None:
        server = self.serve(
            "octo-15-wrist-goal-padded", "--dataset", "short_arm", "--max-body", 100_000, "--threads", 1
        )
        self.soak(server, ask_for_actions, "/act", {"image": [[[1, 2, 3]]], "instruction": "hei", "seed": 1})
