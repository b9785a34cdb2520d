"""The small checkpoints of tests/fixtures, and what their own frameworks computed."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import relume

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
TOKENIZER = FIXTURES / "spiece.model"
WORDS = ["the", "ja", "in", "is", "on", "al", "et"]


def having(file: str) -> list[str]:
    names = sorted(path.parent.name for path in FIXTURES.glob(f"*/{file}"))
    assert names
    return names


def read_json(case: str, file: str = "case.json") -> Any:  # noqa: ANN401
    return json.loads((FIXTURES / case / file).read_text())


def path_of(case: str) -> Path:
    return FIXTURES / case / str(read_json(case)["model"])


def flags_of(case: str) -> list[tuple[str, str]]:
    words = read_json(case).get("args", [])
    return list(zip(words[::2], words[1::2], strict=True))


def load_case(case: str, *, exact: bool = False) -> relume.Model:
    overrides = dict(value.split("=") for flag, value in flags_of(case) if flag == "--set")
    adapter = next((FIXTURES / case / value for flag, value in flags_of(case) if flag == "--adapter"), None)
    return relume.load(path_of(case), tokenizer=False, overrides=overrides, adapter=adapter, exact=exact)


def arrays(case: str, file: str) -> dict[str, NDArray[Any]]:
    return dict(relume.open(FIXTURES / case / file))


def load_t5() -> relume.Model:
    return relume.load(path_of("t5-hf-v10-bin"), tokenizer=TOKENIZER)


def load_chatting(folder: Path, context: int = 500) -> relume.Model:
    shutil.copy(TOKENIZER, folder / "tokenizer.model")
    template = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}. {% endfor %}a"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return relume.load(path_of("phi-lowbit-asym-int5"), tokenizer=folder, overrides={"context": context})


def trainable() -> relume.Checkpoint:
    return relume.open(path_of("t5-train-v11"), tokenizer=TOKENIZER)


def sentence(number: int) -> str:
    return " ".join(WORDS[int(digit)] for digit in np.base_repr(number, len(WORDS)))


def write_pairs(path: Path) -> Path:
    rows = [json.dumps({"input": sentence(row**2), "target": sentence(row + 1)}) for row in range(21)]
    path.write_text("\n".join(rows) + "\n")
    return path
