"""Teaches a small RWKV-6 to solve Sudoku, from nothing, and solves puzzles with its ncnn graph.

    sudoku.py solve .3....34.1.....2     with the 4×4 model beside this script; a dot is an empty cell
    sudoku.py train FOLDER [--side 9]    makes puzzles, trains, converts, and scores the held-out ones

It needs `relume` on the path. A prompt lists the clues. The answer writes out a search: it goes through the empty
cells row by row, fills each that has one candidate left (`B3=2`), passes over the others (`B3?`), and starts again.
On a 9×9 board it also lists each cell's candidates (`B3:1:4?`): without them, the loss soon stops falling.
"""

import argparse
import json
import math
import random
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

# The digits, row by row. In a puzzle, a dot is an empty cell.
Board = str

HELD_OUT = 2000


@dataclass(frozen=True)
class Recipe:
    clues: range
    puzzles: int
    layers: int
    steps: int
    batch: int
    max_tokens: int


RECIPES = {
    4: Recipe(clues=range(4, 9), puzzles=50_000, layers=2, steps=1500, batch=16, max_tokens=256),
    9: Recipe(clues=range(36, 46), puzzles=50_000, layers=3, steps=7000, batch=8, max_tokens=2500),
}


class Sudoku:
    def __init__(self, side: int) -> None:
        box = math.isqrt(side)
        self.side, self.rows, self.digits = side, "ABCDEFGHI"[:side], "123456789"[:side]
        self.lists_candidates = side > 4
        self.cells = [row + column for row in self.rows for column in self.digits]
        # The row, the column and the box of each cell, numbered in one run.
        self.units = [(r, side + c, 2 * side + r // box * box + c // box) for r in range(side) for c in range(side)]

    def tokens(self) -> list[str]:
        marks = [";", "? ", *(f"={d} " for d in self.digits), *(f"\n{row}: " for row in self.rows)]
        lists = [" ", *(f":{d}" for d in self.digits)] if self.lists_candidates else []
        return [*marks, *self.cells, *lists]

    def unused(self, board: Board) -> list[set[str]]:
        """The digits that each unit still lacks."""
        unused = [set(self.digits) for _ in range(3 * self.side)]
        for digit, units in zip(board, self.units, strict=True):
            for unit in units:
                unused[unit].discard(digit)
        return unused

    def solves(self, puzzle: Board, board: Board) -> bool:
        keeps_clues = all(clue in (".", digit) for clue, digit in zip(puzzle, board, strict=True))
        return keeps_clues and not any(self.unused(board))

    def random_grid(self, draw: random.Random) -> Board:
        unused = self.unused("." * len(self.cells))

        def fill(cell: int) -> Board | None:
            if cell == len(self.cells):
                return ""
            row, column, box = (unused[unit] for unit in self.units[cell])
            candidates = sorted(row & column & box)
            draw.shuffle(candidates)
            for digit in candidates:
                for unit in (row, column, box):
                    unit.remove(digit)
                if (rest := fill(cell + 1)) is not None:
                    return digit + rest
                for unit in (row, column, box):
                    unit.add(digit)
            return None

        return fill(0) or ""

    def search(self, puzzle: Board) -> str | None:
        """The answer to learn, unless a whole pass fills no cell. Every step is forced, so the solution is unique."""
        unused, written = self.unused(puzzle), []
        empty = [
            {cell for cell in range(r * self.side, (r + 1) * self.side) if puzzle[cell] == "."}
            for r in range(self.side)
        ]
        while left := sum(map(len, empty)):
            for name, cells in zip(self.rows, empty, strict=True):
                written.append(f"\n{name}: ")
                for cell in sorted(cells):
                    row, column, box = self.units[cell]
                    candidates = unused[row] & unused[column] & unused[box]
                    listed = "".join(f":{digit}" for digit in sorted(candidates)) if self.lists_candidates else ""
                    if len(candidates) > 1:
                        written.append(f"{self.cells[cell]}{listed}? ")
                        continue
                    if listed:
                        written.append(f"{self.cells[cell]}{listed} ")
                    for unit in (row, column, box):
                        unused[unit] -= candidates
                    cells.remove(cell)
                    written.append(f"{self.cells[cell]}={candidates.pop()} ")
            if left == sum(map(len, empty)):
                return None
        return "".join(written)

    def examples(self, count: int, clues: range) -> dict[Board, str]:
        """Distinct puzzles with their answers. Each number of clues is drawn as often, though few rarely suffice."""
        draw, examples = random.Random(0), dict[Board, str]()
        while len(examples) < count:
            grid, given, answer = self.random_grid(draw), draw.choice(clues), None
            while answer is None:
                kept = set(draw.sample(range(len(grid)), given))
                puzzle = "".join(digit if cell in kept else "." for cell, digit in enumerate(grid))
                answer = self.search(puzzle)
            examples[puzzle] = answer
        return examples

    def prompt(self, puzzle: Board) -> str:
        return "".join(f"{cell}={digit} " for cell, digit in zip(self.cells, puzzle, strict=True) if digit != ".") + ";"

    def read(self, puzzle: Board, answer: str) -> Board:
        filled = dict(re.findall(r"([A-I]\d)=(\d)", answer))
        return "".join(filled.get(cell, clue) for cell, clue in zip(self.cells, puzzle, strict=True))


def relume(*words: object) -> str:
    return subprocess.run(["relume", *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def train(folder: Path, side: int, steps: int | None) -> None:
    game, recipe = Sudoku(side), RECIPES[side]
    folder.mkdir(exist_ok=True)
    config, vocabulary = folder / "config.json", folder / "vocab.txt"
    data, held_out = folder / "puzzles.jsonl", folder / "held-out.jsonl"

    # Id 0 ends an answer.
    vocabulary.write_text("".join(f"{n} {token!r} {len(token)}\n" for n, token in enumerate(game.tokens(), 1)))
    sizes = {"vocab_size": len(game.tokens()) + 1, "num_hidden_layers": recipe.layers, "hidden_size": 128}
    inner = {"head_size": 32, "intermediate_size": 256, "time_mix_extra_dim": 8, "time_decay_extra_dim": 16}
    config.write_text(json.dumps({"model_type": "rwkv6", **sizes, **inner}))
    examples = game.examples(HELD_OUT + recipe.puzzles, recipe.clues)
    rows = [json.dumps({"prompt": game.prompt(puzzle), "target": answer}) + "\n" for puzzle, answer in examples.items()]
    held_out.write_text("".join(rows[:HELD_OUT]))
    data.write_text("".join(rows[HELD_OUT:]))

    fresh, run, graph = folder / "fresh.pth", folder / "run", folder / "ncnn"
    relume("init", config, fresh, "--force")
    schedule = ["--learning-rate", 0.004, "--warmup-steps", 100, "--schedule", "cosine", "--weight-decay", 0.05]
    amounts = ["--steps", steps or recipe.steps, "--batch", recipe.batch, "--target-length", recipe.max_tokens]
    # A .pth cannot say whether its keys are clamped.
    unclamped = ["--set", "key_clamp=false"]
    relume("train", fresh, *unclamped, "--tokenizer", vocabulary, "--data", data, "--out", run, *amounts, *schedule)
    relume("convert", run, graph, *unclamped, "--to", "ncnn", "--dtype", "f16", "--force")

    lines = relume("run", graph, "--input", held_out, "--max-tokens", recipe.max_tokens, "--json").splitlines()
    answers = zip(list(examples)[:HELD_OUT], (json.loads(line)["text"] for line in lines), strict=True)
    solved = sum(game.solves(puzzle, game.read(puzzle, answer)) for puzzle, answer in answers)
    print(f"{graph} solves {solved} of {HELD_OUT} held-out puzzles")


def solve(model: Path | None, puzzle: Board) -> None:
    side = math.isqrt(len(puzzle))
    if side not in RECIPES or side * side != len(puzzle) or not set(puzzle) <= {".", *Sudoku(side).digits}:
        raise SystemExit("a puzzle is 16 or 81 characters, row by row: its digits, and a dot for an empty cell")
    game, model = Sudoku(side), model or Path(__file__).with_name(f"sudoku-{side}x{side}")
    if not model.exists():
        raise SystemExit(
            f"there is no {model}; make one with `train FOLDER --side {side}`, and pass --model FOLDER/ncnn"
        )
    answer = relume("run", model, game.prompt(puzzle), "--max-tokens", RECIPES[side].max_tokens)
    board = game.read(puzzle, answer)
    print(answer.strip(), end="\n\n")
    for start in range(0, len(puzzle), side):
        print(*puzzle[start : start + side], "  ", *board[start : start + side])
    if not game.solves(puzzle, board):
        raise SystemExit("that is no solution: the puzzle needs a guess or has none, or the model has erred")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training, solving = commands.add_parser("train"), commands.add_parser("solve")
    training.add_argument("folder", type=Path)
    training.add_argument("--side", type=int, choices=RECIPES, default=4)
    training.add_argument("--steps", type=int)
    solving.add_argument("puzzle")
    solving.add_argument("--model", type=Path)
    given = parser.parse_args()
    if not shutil.which("relume"):
        raise SystemExit("relume is not on the path; install it with `cargo install --locked --path crates/relume-cli`")
    if given.command == "train":
        train(given.folder, given.side, given.steps)
    else:
        solve(given.model, given.puzzle)


if __name__ == "__main__":
    main()
