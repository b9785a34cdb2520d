"""Orbax restores the trees, and TensorStore opens T5X's arrays from their specs, as T5X does."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from support import Arrays, Case, model

Tree = dict[str, Any]


def leaves(tree: Tree, is_leaf: Callable[[Tree], bool] = lambda _: False) -> Iterator[tuple[str, Any]]:
    for key, node in tree.items():
        if isinstance(node, dict) and not is_leaf(node):
            yield from ((f"{key}/{path}", leaf) for path, leaf in leaves(node, is_leaf))
        else:
            yield key, node


def restore(tree: Path) -> Arrays:
    return {name: np.asarray(leaf) for name, leaf in leaves(ocp.PyTreeCheckpointer().restore(tree))}


def restore_t5x(step: Path) -> Arrays:
    def inline(_: int, payload: bytes) -> object:
        shape, dtype, data = msgpack.unpackb(payload)
        return np.frombuffer(data, dtype).reshape(shape)

    def stored(spec: Tree) -> object:
        spec["kvstore"]["path"] = str(step / spec["kvstore"]["path"])
        return tensorstore.open(spec, open=True).result().read().result()

    root = msgpack.unpackb((step / "checkpoint").read_bytes(), ext_hook=inline)
    assert root["version"] == 3
    found = leaves(root["optimizer"], lambda node: "kvstore" in node)
    return {name: np.asarray(stored(leaf) if isinstance(leaf, dict) else leaf) for name, leaf in found}


class Orbax(Case):
    def test_octo(self) -> None:
        source = model("octo-15-wrist-goal-padded")
        (tree,) = self.convert(source, "orbax").glob("*/default")
        self.assert_same(restore(tree), self.raw(source))

    def test_a_training_state_through_orbax(self) -> None:
        source = model("t5-x-scanned")
        self.assert_same(restore(self.convert(source, "orbax") / "checkpoint_9/state"), self.raw(source))

    def test_a_training_state_through_tensorstore(self) -> None:
        source = model("t5-x-scanned")
        self.assert_same(restore_t5x(self.convert(source, "t5x") / "checkpoint_9"), self.raw(source))

    def test_bfloat16_from_transformers(self) -> None:
        got = restore_t5x(self.convert(model("t5-hf-umt5-bf16"), "t5x") / "checkpoint_0")
        wanted = self.raw(self.convert(model("t5-hf-umt5-bf16"), "hf", "--dtype", "f32"))
        kernel = got["target/encoder/encoder/mlp/wo/kernel"]
        self.assertEqual(kernel.dtype.name, "bfloat16")
        layer = wanted["encoder.block.1.layer.1.DenseReluDense.wo.weight"]
        np.testing.assert_array_equal(kernel[:, 1].astype(np.float32), layer.T)
