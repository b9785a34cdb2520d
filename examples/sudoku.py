"""Teaches a small RWKV-6 to solve 4×4 Sudoku, from nothing, and solves puzzles with its ncnn graph.

    sudoku.py solve .3....34.1.....2     with the model beside this script; a dot is an empty cell
    sudoku.py train FOLDER               makes puzzles, trains, converts, and scores the held-out ones

It needs `relume` on the path. A cell and its digit are one token, such as `B3=2`. A prompt lists the clues, and its
answer every cell.
"""

import argparse
import itertools
import json
import random
import subprocess
from pathlib import Path

# Sixteen digits, row by row. In a puzzle, a dot is an empty cell.
Board = str

CELLS = [row + column for row in "ABCD" for column in "1234"]
UNITS = [
    *([4 * row + column for column in range(4)] for row in range(4)),
    *([4 * row + column for row in range(4)] for column in range(4)),
    *([corner + offset for offset in (0, 1, 4, 5)] for corner in (0, 2, 8, 10)),
]
# Id 0 ends an answer.
TOKENS = ["\n", *(f"{cell}={digit} " for cell in CELLS for digit in "1234")]
CONFIG = {
    "model_type": "rwkv6",
    "vocab_size": len(TOKENS) + 1,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "head_size": 32,
    "intermediate_size": 512,
    "time_mix_extra_dim": 8,
    "time_decay_extra_dim": 16,
}
HELD_OUT = 2000


def relume(*words: object) -> str:
    return subprocess.run(["relume", *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def is_solved(board: Board) -> bool:
    return all({board[cell] for cell in unit} == set("1234") for unit in UNITS)


def make_puzzles(count: int) -> list[tuple[Board, Board]]:
    """Distinct puzzles of four to eight clues, each with its one solution."""
    rows = ["".join(row) for row in itertools.permutations("1234")]
    grids = [grid for grid in map("".join, itertools.product(rows, repeat=4)) if is_solved(grid)]
    # For each cell and digit, a bit for every grid that has it.
    holders = [
        {d: sum(1 << n for n, grid in enumerate(grids) if grid[cell] == d) for d in "1234"} for cell in range(16)
    ]
    draw = random.Random(0)
    puzzles: dict[Board, Board] = {}
    while len(puzzles) < count:
        grid, clues, fitting = draw.choice(grids), draw.sample(range(16), draw.randint(4, 8)), -1
        for cell in clues:
            fitting &= holders[cell][grid[cell]]
        if fitting.bit_count() == 1:
            puzzles["".join(digit if cell in clues else "." for cell, digit in enumerate(grid))] = grid
    return list(puzzles.items())


def spell(board: Board) -> str:
    return "".join(f"{cell}={digit} " for cell, digit in zip(CELLS, board, strict=True) if digit != ".")


def read(answer: str) -> Board:
    digits = dict(word.split("=") for word in answer.split())
    return "".join(digits.get(cell, ".") for cell in CELLS)


def write_rows(path: Path, puzzles: list[tuple[Board, Board]]) -> None:
    rows = (json.dumps({"prompt": spell(puzzle) + "\n", "target": spell(grid)}) for puzzle, grid in puzzles)
    path.write_text("\n".join(rows) + "\n")


def train(folder: Path, steps: int) -> None:
    folder.mkdir(exist_ok=True)
    config, vocabulary = folder / "config.json", folder / "vocab.txt"
    data, held_out = folder / "puzzles.jsonl", folder / "held-out.jsonl"
    config.write_text(json.dumps(CONFIG))
    vocabulary.write_text("".join(f"{n} {token!r} {len(token)}\n" for n, token in enumerate(TOKENS, 1)))
    puzzles = make_puzzles(HELD_OUT + 400_000)
    write_rows(held_out, puzzles[:HELD_OUT])
    write_rows(data, puzzles[HELD_OUT:])

    fresh, run, graph = folder / "fresh.pth", folder / "run", folder / "ncnn"
    relume("init", config, fresh, "--force")
    schedule = ["--learning-rate", 0.004, "--warmup-steps", 100, "--schedule", "cosine", "--weight-decay", 0.05]
    sizes = ["--steps", steps, "--batch", 64, "--save-every", 1000]
    # A .pth cannot say whether its keys are clamped.
    unclamped = ["--set", "key_clamp=false"]
    relume("train", fresh, *unclamped, "--tokenizer", vocabulary, "--data", data, "--out", run, *sizes, *schedule)
    relume("convert", run, graph, *unclamped, "--to", "ncnn", "--dtype", "f16", "--force")

    answers = relume("run", graph, "--input", held_out, "--max-tokens", 17, "--json").splitlines()
    boards = [read(json.loads(answer)["text"]) for answer in answers]
    solved = sum(board == grid for board, (_, grid) in zip(boards, puzzles[:HELD_OUT], strict=True))
    print(f"{graph} solves {solved} of {HELD_OUT} held-out puzzles")


def solve(model: Path, puzzle: Board) -> None:
    if len(puzzle) != 16 or not set(puzzle) <= set("1234."):
        raise SystemExit("a puzzle is sixteen characters, row by row: the digits 1 to 4, and a dot for an empty cell")
    board = read(relume("run", model, spell(puzzle) + "\n", "--max-tokens", 17))
    for start in range(0, 16, 4):
        print(*puzzle[start : start + 4], "  ", *board[start : start + 4])
    if not is_solved(board) or any(clue not in (".", digit) for clue, digit in zip(puzzle, board, strict=True)):
        raise SystemExit("that is no solution: the model has erred, or the puzzle has none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training, solving = commands.add_parser("train"), commands.add_parser("solve")
    training.add_argument("folder", type=Path)
    training.add_argument("--steps", type=int, default=10_000)
    solving.add_argument("puzzle")
    solving.add_argument("--model", type=Path, default=Path(__file__).with_name("sudoku-4x4"))
    given = parser.parse_args()
    if given.command == "train":
        train(given.folder, given.steps)
    else:
        solve(given.model, given.puzzle)


if __name__ == "__main__":
    main()
