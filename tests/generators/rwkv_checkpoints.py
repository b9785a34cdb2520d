"""Writes the fixtures rwkv7-pth, rwkv7-time-state and rwkv6-time-state: random weights, run by the `rwkv` package.

It needs torch, safetensors and rwkv 0.8.32.
"""

import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
VOCABULARY, HEADS, HEAD_SIZE, HIDDEN = 97, 2, 32, 96
WIDTH = HEADS * HEAD_SIZE
PROMPT, NEW_TOKENS = [38, 43, 37, 20, 74, 68, 6, 7], 16

Shapes = dict[str, tuple[int, ...]]
VECTOR = (1, 1, WIDTH)


def time_mixing(version: int) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (WIDTH, WIDTH) for name in ["receptance", "key", "value", "output"]}
    if version == 6:
        shapes |= {f"time_maa_{name}": VECTOR for name in "xwkvrg"}
        shapes |= {"time_maa_w1": (WIDTH, 5 * 8), "time_maa_w2": (5, 8, WIDTH), "time_decay": VECTOR}
        shapes |= {"time_decay_w1": (WIDTH, 16), "time_decay_w2": (16, WIDTH), "time_faaaa": (HEADS, HEAD_SIZE)}
        return shapes | {"gate.weight": (WIDTH, WIDTH)}
    shapes |= dict.fromkeys(["x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "v0", "k_k", "k_a"], VECTOR)
    for name, rank in {"w": 16, "a": 12, "v": 8, "g": 20}.items():
        shapes |= {f"{name}1": (WIDTH, rank), f"{name}2": (rank, WIDTH)}
    return shapes | {"r_k": (HEADS, HEAD_SIZE)}


def weights(version: int, layers: int, *, is_tuned: bool) -> dict[str, torch.Tensor]:
    shapes: Shapes = {"emb.weight": (VOCABULARY, WIDTH), "head.weight": (VOCABULARY, WIDTH)}
    norms = ["ln_out", "blocks.0.ln0"]
    for block in [f"blocks.{index}" for index in range(layers)]:
        time = time_mixing(version) | ({"time_state": (HEADS, HEAD_SIZE, HEAD_SIZE)} if is_tuned else {})
        channel: Shapes = {"key.weight": (HIDDEN, WIDTH), "value.weight": (WIDTH, HIDDEN)}
        if version == 6:
            channel |= {"time_maa_k": VECTOR, "time_maa_r": VECTOR, "receptance.weight": (WIDTH, WIDTH)}
        else:
            channel |= {"x_k": VECTOR}
        shapes |= {f"{block}.att.{name}": shape for name, shape in time.items()}
        shapes |= {f"{block}.ffn.{name}": shape for name, shape in channel.items()}
        norms += [f"{block}.ln1", f"{block}.ln2", f"{block}.att.ln_x"]
    drawn = {name: torch.randn(shape) * (0.5 if shape == VECTOR else 0.15) for name, shape in shapes.items()}
    for norm in norms:
        drawn |= {f"{norm}.weight": 1 + 0.2 * torch.randn(WIDTH), f"{norm}.bias": 0.1 * torch.randn(WIDTH)}
    return {name: tensor.bfloat16() for name, tensor in drawn.items()}


def write(name: str, version: int, layers: int, *, is_tuned: bool) -> None:
    torch.manual_seed(version + layers)
    folder, stored = FIXTURES / name, weights(version, layers, is_tuned=is_tuned)
    (folder / "model").mkdir(parents=True, exist_ok=True)
    path = folder / "model" / "rwkv-tiny.pth"

    # The package would round ln0's result to the stored type, so it is given the same values in f32.
    torch.save({key: tensor.float() for key, tensor in stored.items()}, path)
    model = package(version)(str(path.with_suffix("")), "cpu fp32")
    state = None
    if is_tuned and version == 7:
        # The package reads time_state only for version 6. RWKV-Runner hands it version 7's as it is stored.
        state = model.generate_zero_state()
        state[1::3] = [stored[f"blocks.{index}.att.time_state"].float() for index in range(layers)]
    ids, rows = list(PROMPT), []
    for position in range(len(PROMPT) + NEW_TOKENS - 1):
        logits, state = model.forward([ids[position]], state)
        rows.append(logits)
        ids += [int(logits.argmax())] if position + 1 == len(ids) else []

    torch.save(stored, path)
    save_file({"input_ids": torch.tensor(ids[:-1])}, folder / "inputs.safetensors")
    save_file({"logits": torch.stack(rows)}, folder / "expected.safetensors")
    case = {
        "about": f"RWKV-{version} in bf16: {layers} layers, 2 heads of 32" + ", a tuned time_state" * is_tuned,
        "made_by": f"tests/generators/{Path(__file__).name}, with rwkv {importlib.metadata.version('rwkv')}",
        "model": "model/rwkv-tiny.pth",
        "args": [],
        "tolerance": 1e-4,
        "greedy": {"prompt": PROMPT, "expected": ids[len(PROMPT) :]},
    }
    (folder / "case.json").write_text(json.dumps(case) + "\n")


def package(version: int) -> Any:  # noqa: ANN401
    """The package picks its model by the environment, as it is imported."""
    os.environ |= {"RWKV_V7_ON": str(int(version == 7)), "RWKV_JIT_ON": "0"}
    return importlib.reload(importlib.import_module("rwkv.model")).RWKV


if __name__ == "__main__":
    write("rwkv6-time-state", 6, 2, is_tuned=True)
    write("rwkv7-time-state", 7, 2, is_tuned=True)
    write("rwkv7-pth", 7, 3, is_tuned=False)
