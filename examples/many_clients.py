"""Times a running `relume serve` for one client and for many, and checks that their greedy answers are the same.

python3 examples/many_clients.py [--url http://127.0.0.1:8000] [--clients 16] [--tokens 64]
"""

import argparse
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

TOPICS = "Rivers Bees Ice Volcanoes Trains Clocks Bridges Whales Comets Deserts Violins Ships Forests Salt Kites Maps"


def ask(url: str, prompt: str, tokens: int) -> str:
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True})
    with urllib.request.urlopen(f"{url}/v1/completions", body.encode()) as reply:
        answer = json.load(reply)
    assert answer["usage"]["completion_tokens"] == tokens
    return str(answer["choices"][0]["text"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    flags, topics = parser.parse_args(), TOPICS.split()
    prompts = [f"{topics[i % len(topics)]}, part {i}. Write a short essay for children." for i in range(flags.clients)]
    ask(flags.url, "A warm-up.", 4)

    answers, rates = [], []
    for clients in [1, flags.clients]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers.append(list(pool.map(lambda prompt: ask(flags.url, prompt, flags.tokens), prompts)))
        rates.append(len(prompts) * flags.tokens / (time.perf_counter() - start))
        print(f"{clients:3} at once: {rates[-1]:.1f} tokens/s")
    if answers[0] != answers[1]:
        raise SystemExit("the answers differ")
    print(f"{rates[1] / rates[0]:.2f} times as many, with the same answers")


if __name__ == "__main__":
    main()
