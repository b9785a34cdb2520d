"""ncnn runs the graphs token by token, and gets what the `rwkv` package got from the .pth."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
from numpy.typing import NDArray

from support import FLOAT, Case, expected, inputs, model

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(folder: Path, ids: list[int]) -> NDArray[Any]:
    net = ncnn.Net()
    for option in ["use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage"]:
        setattr(net.opt, option, False)
    assert net.load_param(str(folder / "model.ncnn.param")) == 0
    assert net.load_model(str(folder / "model.ncnn.bin")) == 0
    _, layers, heads, size, _ = np.array(net.create_extractor().extract("model_info")[1]).astype(int)
    state = [np.zeros((heads, size, size) if slot % 3 == 1 else heads * size, np.float32) for slot in range(3 * layers)]
    logits = []
    for token in ids:
        given = {"token": np.array([token], np.int32)} | {f"state_{slot}_in": own for slot, own in enumerate(state)}
        with net.create_extractor() as extractor:
            for name, array in given.items():
                extractor.input(name, ncnn.Mat(array).clone())
            state = [np.array(extractor.extract(f"state_{slot}_out")[1]) for slot in range(len(state))]
            logits.append(np.array(extractor.extract("logits")[1]).reshape(-1))
    return np.stack(logits)


class Ncnn(Case):
    def test_exact_conversions(self) -> None:
        for case in ["rwkv6-pth", "rwkv6-ncnn-kclamp-fp16", "rwkv7-pth", "rwkv7-ncnn"]:
            with self.subTest(case):
                got = run(self.convert(model(case), "ncnn"), inputs(case)["input_ids"].tolist())
                self.assert_close(got, expected(case)["logits"], FLOAT)

    def test_half_precision_with_the_key_clamp(self) -> None:
        out = self.convert(model("rwkv6-pth"), "ncnn", "--dtype", "f16", "--set", "key_clamp=true")
        ids = inputs("rwkv6-pth")["input_ids"].tolist()
        self.assert_close(run(out, ids), self.logits(out, ids), FLOAT)

    def test_the_sudoku_example_solves_boards_as_ncnn_does(self) -> None:
        lines = (EXAMPLES / "sudoku-4x4" / "vocab.txt").read_text().splitlines()
        tokens = ["", *(ast.literal_eval(line.split(" ", 1)[1].rsplit(" ", 1)[0]) for line in lines)]

        def ids(text: str) -> list[int]:
            return [tokens.index(token) for token in re.findall("|".join(map(re.escape, tokens[1:])), text)]

        boards = {
            ".24.1.2.43..21..": "3241142343122134",
            ".3....34.1.....2": "4321123421433412",
            "13.2.2.1.1..2...": "1342423131242413",
        }
        path = os.pathsep.join([str(Path(os.environ["RELUME"]).parent), os.environ["PATH"]])
        for puzzle, solution in boards.items():
            with self.subTest(puzzle):
                command = [sys.executable, str(EXAMPLES / "sudoku.py"), "solve", puzzle]
                shown = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
                search, board = shown.split("\n\n")
                self.assertEqual("".join(digit for row in board.splitlines() for digit in row.split()[4:]), solution)
                clues = [
                    f"{'ABCD'[cell // 4]}{cell % 4 + 1}={digit} " for cell, digit in enumerate(puzzle) if digit != "."
                ]
                answer = ids(f"\n{search} ")
                logits = run(EXAMPLES / "sudoku-4x4", [*ids("".join(clues) + ";"), *answer])
                self.assertEqual(logits[-len(answer) - 1 :].argmax(axis=1).tolist(), [*answer, 0])
