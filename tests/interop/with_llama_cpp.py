"""llama.cpp runs the files, with their tokenizers."""

import json
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from support import INT8, Case, expected, inputs, model, relume

# llama.cpp keeps its attention cache in f16.
HALF = 5e-3


def logits(path: Path, ids: list[int], context: int = 0) -> NDArray[Any]:
    llama = llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, verbose=False)
    llama.eval(ids)
    return np.array(llama.scores[: len(ids)])


class LlamaCpp(Case):
    def test_floats(self) -> None:
        for case in ["llama-3-tied", "llama-phi3-longrope", "llama-gguf-q8-0", "phi-gguf-fused"]:
            with self.subTest(case):
                path = self.convert(self.convert(model(case), "hf", "--dtype", "f32"), "gguf")
                self.assert_close(logits(path, inputs(case)["input_ids"].tolist()), expected(case)["logits"], HALF)

    def test_low_bit_blocks(self) -> None:
        for case in ["phi-lowbit-asym-int5", "llama-lowbit-qwen2-sym-int8"]:
            with self.subTest(case):
                path = self.convert(model(case), "gguf")
                self.assert_close(logits(path, inputs(case)["input_ids"].tolist()), expected(case)["logits"], INT8)

    def test_splits(self) -> None:
        case = "llama-3-tied"
        first = min(self.convert(model(case), "gguf", "--dtype", "f32", "--shard-size", "10kB").iterdir())
        self.assert_close(logits(first, inputs(case)["input_ids"].tolist()), expected(case)["logits"], HALF)

    def test_smollm_tokenises_and_chats(self) -> None:
        name = self.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
        llama = llama_cpp.Llama(str(self.convert(name, "gguf", "--quantize", "q8")), n_ctx=256, verbose=False)
        text = "<|im_start|>It's 12345 o'clock  in Zürich!\n\n1. 你好"
        ours = json.loads(relume("run", name, text, "--max-tokens", 1, "--json"))["prompt_tokens"]
        self.assertEqual(llama.tokenize(text.encode(), special=True), ours)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = llama.create_chat_completion(question, temperature=0, max_tokens=200)["choices"]
        self.assertIn("Paris", choice["message"]["content"])
        self.assertEqual(choice["finish_reason"], "stop")
