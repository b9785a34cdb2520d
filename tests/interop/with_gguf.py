"""llama.cpp's Python package reads the files, and its reference quantiser gives the same blocks."""

from pathlib import Path

import gguf
import numpy as np

from support import Arrays, Case, model

LLAMA = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}


def values(path: Path) -> Arrays:
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors}


class Gguf(Case):
    def test_quantising_gives_the_reference_blocks(self) -> None:
        source = self.init(LLAMA, "hf")
        floats = values(self.convert(source, "gguf"))
        for kind in ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]:
            with self.subTest(kind):
                tensors = gguf.GGUFReader(self.convert(source, "gguf", "--quantize", kind)).tensors
                matrices = [tensor for tensor in tensors if len(tensor.shape) == 2]
                self.assertEqual({tensor.tensor_type.name for tensor in matrices}, {kind})
                for tensor in matrices:
                    np.testing.assert_array_equal(tensor.data, gguf.quantize(floats[tensor.name], tensor.tensor_type))

    def test_low_bit_blocks_keep_their_values(self) -> None:
        source = model("phi-lowbit-asym-int5")
        got, wanted = values(self.convert(source, "gguf")), self.raw(source)
        np.testing.assert_array_equal(got["blk.0.ffn_up.weight"], wanted["model.layers.0.mlp.fc1.weight"])
        np.testing.assert_array_equal(got["output.weight"], wanted["lm_head.weight"])

    def test_llama_comes_back_in_the_order_of_llama_cpp(self) -> None:
        original = next(model("llama-gguf-q8-0").glob("*.gguf"))
        self.assert_same(values(self.convert(self.convert(original, "hf"), "gguf")), values(original))
