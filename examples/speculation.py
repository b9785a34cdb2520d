"""Times `relume run` with and without guesses, from its first token to its last, and checks that the text is the same.

python3 examples/speculation.py --guess=--lookup --prompt prose MODEL [the flags of run]
"""

import argparse
import os
import statistics
import subprocess
import time

PROSE = (
    "The old lighthouse stood on a rocky island about two miles from the harbour. Every evening the keeper climbed "
    "the narrow stairs, cleaned the great lens and lit the lamp. Ships that passed in the night knew its slow white "
    "flash, and many a sailor owed it his life."
)
CODE = """def summarise(values):
    total = 0
    largest = values[0]
    for value in values:
        total += value
        if value > largest:
            largest = value
    return {"mean": total / len(values), "largest": largest, "count": len(values)}
"""
PROMPTS = {
    "prose": f"Correct the spelling in this text: {PROSE.replace('narrow', 'narow').replace('night', 'nigth')}",
    "code": f"{CODE}\n\n# The same function, with total renamed to amount:\ndef summarise(values):\n",
    "free": "Translate English to German: Nobody expected that a small village would become famous for its library, "
    "but visitors now come from many countries to read old letters, maps and songs there.",
    "story": "Once upon a time, in a valley far from any road,",
}


def timed(command: list[str]) -> tuple[float, bytes]:
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        text, start, end = os.read(process.stdout.fileno(), 1), time.perf_counter(), 0.0
        while more := os.read(process.stdout.fileno(), 4096):
            text, end = text + more, time.perf_counter()
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    return end - start, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--guess", action="append", required=True, help="--guess=--lookup, or --guess=--draft=MODEL")
    parser.add_argument("--prompt", action="append", choices=PROMPTS, required=True)
    parser.add_argument("--runs", type=int, default=3)
    flags, rest = parser.parse_known_args()
    for name in flags.prompt:
        command = [os.environ.get("RELUME", "relume"), "run", *rest, "--max-tokens", "64", PROMPTS[name]]
        manners = [[], *([guess] for guess in flags.guess)]
        runs = [[timed(command + manner) for manner in manners] for _ in range(flags.runs)]
        if len({text for run in runs for _, text in run}) > 1:
            raise SystemExit(f"{name}: the answers differ")
        plain, *others = (statistics.median(seconds for seconds, _ in same) for same in zip(*runs, strict=True))
        print(f"{name}: {runs[0][0][1].decode()!r}\n  without guesses: {1e3 * plain:.0f} ms")
        for guess, seconds in zip(flags.guess, others, strict=True):
            print(f"  {guess}: {1e3 * seconds:.0f} ms, {plain / seconds:.2f} times as fast")


if __name__ == "__main__":
    main()
