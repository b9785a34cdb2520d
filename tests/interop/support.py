"""Runs relume, and compares arrays as the fixtures' tolerances mean it."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import load_file, save_file

Arrays = dict[str, NDArray[Any]]

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
# What f32 sums in another order can differ by, as a share of the largest value.
FLOAT = 1e-4
# The same for tools that round activations to eight bits.
INT8 = 5e-2
QWEN3_AND_GEMMA = ["qwen3", "gemma-1", "gemma-2", "gemma-3-vision", "gemma-1-orbax-lora", "gemma-3-kauldron-lora"]


def relume(*words: object) -> str:
    done = subprocess.run([os.environ["RELUME"], *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise AssertionError(f"relume {words} failed: {done.stdout}{done.stderr}")
    return done.stdout


def read(path: Path) -> Arrays:
    return dict(load_file(path))


def model(case: str) -> Path:
    return FIXTURES / case / "model"


def arguments(case: str) -> list[str]:
    return list(json.loads((FIXTURES / case / "case.json").read_text())["args"])


def inputs(case: str) -> Arrays:
    return read(FIXTURES / case / "inputs.safetensors")


def expected(case: str) -> Arrays:
    """What the fixture's own framework computed, before relume touched it."""
    return read(FIXTURES / case / "expected.safetensors")


class Case(unittest.TestCase):
    def scratch(self, name: str = "out") -> Path:
        """A name in a folder that goes when the test ends."""
        return Path(self.enterContext(tempfile.TemporaryDirectory())) / name

    def convert(self, source: object, to: str, *flags: object) -> Path:
        out = self.scratch(f"out.{to}")
        relume("convert", source, out, "--to", to, *flags)
        return out

    def init(self, config: dict[str, Any], to: str, *flags: object) -> Path:
        path, out = self.scratch("config.json"), self.scratch(f"out.{to}")
        path.write_text(json.dumps(config))
        relume("init", path, out, "--to", to, *flags)
        return out

    def raw(self, source: Path) -> Arrays:
        out = self.scratch()
        relume("convert", source, out, "--raw")
        return read(out)

    def logits(self, source: Path, ids: list[int]) -> NDArray[Any]:
        given, made = self.scratch(), self.scratch()
        save_file({"input_ids": np.array(ids, dtype=np.int64)}, given)
        relume("forward", source, "--exact", "--inputs", given, "--outputs", made)
        return read(made)["logits"]

    def from_hub(self, name: str) -> str:
        try:
            relume("inspect", name)
        except AssertionError as error:
            if not any(cause in str(error) for cause in ("the hub cannot be reached", "offline mode is on")):
                raise
            self.skipTest(str(error))
        return name

    def assert_close(self, got: ArrayLike, wanted: ArrayLike, tolerance: float) -> None:
        got, wanted = np.asarray(got, dtype=np.float64), np.asarray(wanted, dtype=np.float64)
        self.assertEqual(got.shape, wanted.shape)
        self.assertLessEqual(np.abs(got - wanted).max() / max(1.0, np.abs(wanted).max()), tolerance)

    def assert_same(self, got: Arrays, wanted: Arrays) -> None:
        self.assertEqual(sorted(got), sorted(wanted))
        for name, array in wanted.items():
            np.testing.assert_array_equal(got[name], array, err_msg=name, strict=True)
