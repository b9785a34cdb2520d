#!/usr/bin/env python3
"""Runs each target for an amount of CPU time, carries on after a finding, and prints the totals.

Needs Linux and `cargo install --locked cargo-fuzz`, and pyarrow for the seeds of `lerobot`.
Time adds up over calls: delete target/runs.jsonl to start again.
"""

import argparse
import json
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from seeds import SEEDS

HERE = Path(__file__).resolve().parent
LEDGER = HERE / "target/runs.jsonl"
BUILD = ["cargo", "fuzz", "build", "--sanitizer=none", "--release", "--debug-assertions", "--codegen-units=16"]
# Without a sanitizer libFuzzer cannot see single allocations, so a huge one must fail by itself.
ADDRESS_SPACE = 4 << 30
MOST_FINDINGS = 5


@dataclass
class Run:
    target: str
    seconds: float
    executions: int
    finding: bool


def total(target: str) -> tuple[float, int]:
    lines = LEDGER.read_text().splitlines() if LEDGER.exists() else []
    runs = [run for run in (Run(**json.loads(line)) for line in lines) if run.target == target]
    return sum(run.seconds for run in runs), sum(run.executions for run in runs)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fuzz(target: str, seconds: float) -> Run:
    corpus, artifacts, log = HERE / "corpus" / target, HERE / "artifacts" / target, HERE / f"target/{target}.log"
    for folder in corpus, artifacts:
        folder.mkdir(parents=True, exist_ok=True)
    seeds = list(SEEDS[target]())
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    binary = next(HERE.glob(f"target/*/release/{target}"))
    limits = [f"-max_len={max(map(len, seeds)) + 2048}", "-rss_limit_mb=2048", "-timeout=86400"]
    command = [str(binary), str(corpus), f"-artifact_prefix={artifacts}/", "-print_final_stats=1", *limits]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch, log.open("wb") as output:
        process = subprocess.Popen([*command, "-report_slow_units=86400"], stderr=output, env={"TMPDIR": scratch})
        resource.prlimit(process.pid, resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if cpu_seconds(process.pid) >= seconds:
                os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.5)
    _, status, usage = ended
    text = log.read_text(errors="replace")
    if status:
        print(target, *re.findall(r"panicked at.*\n.*|memory allocation.*|Test unit written.*", text), flush=True)
    counts = re.findall(r"number_of_executed_units: (\d+)", text) or re.findall(r"^#(\d+)", text, re.MULTILINE)
    return Run(target, usage.ru_utime + usage.ru_stime, int(counts[-1]) if counts else 0, status != 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(SEEDS), help="by default, all")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time for each; 0 only prints the totals")
    parser.add_argument("--no-build", action="store_true")
    arguments = parser.parse_args()
    if arguments.seconds and not arguments.no_build:
        subprocess.run(BUILD, cwd=HERE.parent, check=True)
    findings = dict.fromkeys(arguments.targets, 0)
    for target in arguments.targets:
        while (owed := arguments.seconds - total(target)[0]) > 0 and findings[target] < MOST_FINDINGS:
            run = fuzz(target, owed)
            findings[target] += run.finding
            with LEDGER.open("a") as ledger:
                print(json.dumps(asdict(run)), file=ledger)
    print("| target | CPU seconds | executions |\n|---|--:|--:|")
    for target in arguments.targets:
        seconds, executions = total(target)
        print(f"| `{target}` | {int(seconds)} | {executions:,} |")
    raise SystemExit(any(findings.values()))


if __name__ == "__main__":
    main()
