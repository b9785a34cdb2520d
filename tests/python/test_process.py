"""Signals, threads, forks and the command."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import relume
from cases import ROOT, TOKENIZER, load_t5, path_of, sentence, write_pairs

COMMAND = [sys.executable, "-m", "relume"]
# Each of these would take hours.
ENDLESS: relume.GenerateOptions = {"max_tokens": 999_000, "ignore_eos": True}
CALLS: dict[str, Callable[[relume.Model], object]] = {
    "generate": lambda model: model.generate([5], **ENDLESS),
    "beams": lambda model: model.generate([5], **(ENDLESS | {"beams": 2})),
    "stream": lambda model: list(model.stream([5], **ENDLESS)),
    "prompt": lambda model: model.generate([5] * 900_000),
    "score": lambda model: model.score([5], [5] * 900_000),
    "embed": lambda model: model.embed([5] * 900_000),
    "forward": lambda model: model.forward({"input_ids": [5] * 900_000}),
}


def wait_until(is_so: Callable[[], object]) -> None:
    while not is_so():
        time.sleep(0.002)


def working_threads() -> set[str]:
    names = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names[task.name] = (task / "comm").read_text()
    return {task for task, name in names.items() if name == "relume\n"}


def press_ctrl_c(when: Callable[[], object]) -> threading.Thread:
    def press() -> None:
        wait_until(when)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=press, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_ends_the_call_and_the_work(call: str) -> None:
    model = relume.load(path_of("llama-3-tied"), overrides={"context": 1_000_000}, threads=1)
    expected, idle = model.generate([5], max_tokens=3), working_threads()

    def is_at_work() -> bool:
        seen = working_threads() - idle
        time.sleep(0.1)
        return bool(seen & working_threads())

    with pytest.raises(KeyboardInterrupt):
        # It is a Python thread that presses, so the call must have released the GIL.
        press_ctrl_c(is_at_work)
        CALLS[call](model)
    wait_until(lambda: working_threads() <= idle)
    assert model.generate([5], max_tokens=3) == expected


def test_a_dropped_stream_stops_and_an_open_one_does_not_hold_up_the_exit() -> None:
    path, idle = path_of("llama-3-tied"), working_threads()
    next(relume.load(path, overrides={"context": 1_000_000}).stream([5], **ENDLESS))
    wait_until(lambda: working_threads() <= idle)
    code = f"import relume; s = relume.load('{path}', overrides={{'context': 10**6}}).stream([5], **{ENDLESS}); next(s)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_ctrl_c_leaves_nothing_half_written(tmp_path: Path) -> None:
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c(lambda: list(tmp_path.iterdir()))
        relume.init(ROOT / "examples/phi-2.json", tmp_path / "out", overrides={"vocabulary": 1024})
    assert list(tmp_path.iterdir()) == []


def test_threads_share_a_model() -> None:
    model, prompts = load_t5(), [sentence(number * 37) for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda prompt: model.generate(prompt, max_tokens=10), prompts))
    assert answers == model.generate(prompts, max_tokens=10)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_load_its_own_and_can() -> None:
    checkpoint = relume.open(path_of("llama-3-tied"), overrides={"context": 1_000_000})
    model = relume.load(checkpoint, threads=2)
    expected, busy = model.generate([5], max_tokens=4), model.stream([5], **ENDLESS)
    relume.devices()
    if not (child := os.fork()):
        try:
            with pytest.raises(relume.ForkError, match="relume.load in the child"):
                model.generate([5])
            with pytest.raises(relume.ForkError):
                next(busy)
            with pytest.raises(relume.ForkError, match="spawn"):
                relume.load(checkpoint, device="gpu")
            del model, busy
            os._exit(relume.load(checkpoint, threads=2).generate([5], max_tokens=4) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    busy.close()
    assert model.generate([5], max_tokens=4) == expected


@pytest.mark.parametrize(
    ("arguments", "code", "out", "error"),
    [
        (["--version"], 0, f"relume {relume.__version__}", ""),
        (["run", str(path_of("llama-3-tied")), "--tokens", "5", "--max-tokens", "1", "--json"], 0, '{"prompt_', ""),
        (["inspect", os.fsdecode(b"/no/such/\xff")], 1, "", "error: /no/such/"),
        (["diff", str(path_of("t5-mt5")), str(path_of("t5-encoder")), "--json"], 1, '{"equal":false', ""),
        (["run", "--no-such-flag"], 2, "", "error: unexpected argument"),
    ],
)
def test_the_command_exits_as_the_native_one_does(arguments: list[str], code: int, out: str, error: str) -> None:
    ended = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert ended.returncode == code
    assert ended.stdout.startswith(out) and ended.stderr.startswith(error) and "Traceback" not in ended.stderr


def test_the_command_serves_until_ctrl_c() -> None:
    line = [*COMMAND, "serve", str(path_of("t5-hf-v10-bin")), "--tokenizer", str(TOKENIZER), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert process.stdout
            address = next(found[0] for said in process.stdout if (found := re.search(r"http://[\d.:]+", said)))
            assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/health").status == 200
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_the_command_does_not_wait_for_numpy() -> None:
    subprocess.check_call([sys.executable, "-c", "import relume.__main__, sys; sys.exit('numpy' in sys.modules)"])


def test_ctrl_c_kills_the_command_or_saves_its_training(tmp_path: Path) -> None:
    def interrupt(*arguments: object) -> tuple[int, str]:
        line = [*COMMAND, *map(str, arguments), "--tokenizer", str(TOKENIZER)]
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            error = process.communicate()[1].decode()
        assert "Traceback" not in error
        return process.returncode, error

    endless = ["--set", "context=1000000", "--max-tokens", 999_000, "--ignore-eos"]
    assert interrupt("run", path_of("phi-lowbit-asym-int5"), "ja", *endless)[0] == -signal.SIGINT
    flags = ["--data", write_pairs(tmp_path / "pairs.jsonl"), "--out", tmp_path / "run", "--steps", 10**6, "--json"]
    code, error = interrupt("train", path_of("t5-train-v11"), *flags)
    assert code == 1 and f"stopped at step {relume.open(tmp_path / 'run').report.step} " in error
