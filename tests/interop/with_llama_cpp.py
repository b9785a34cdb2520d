"""llama.cpp runs the files, with their tokenizers."""

import json
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import sentencepiece
import transformers
from numpy.typing import NDArray

from support import INT8, QWEN3_AND_GEMMA, Case, arguments, expected, inputs, model, relume

# llama.cpp keeps its attention cache in f16.
HALF = 5e-3


def logits(path: Path, ids: list[int]) -> NDArray[Any]:
    llama = llama_cpp.Llama(str(path), n_ctx=0, logits_all=True, verbose=False)
    llama.eval(ids)
    return np.array(llama.scores[: len(ids)])


class LlamaCpp(Case):
    def test_floats(self) -> None:
        for case in ["llama-3-tied", "llama-phi3-longrope", "llama-gguf-q8-0", "phi-gguf-fused"]:
            with self.subTest(case):
                path = self.convert(self.convert(model(case), "hf", "--dtype", "f32"), "gguf")
                self.assert_close(logits(path, inputs(case)["input_ids"].tolist()), expected(case)["logits"], HALF)

    def test_qwen3_and_gemma(self) -> None:
        for case in QWEN3_AND_GEMMA:
            with self.subTest(case):
                path = self.convert(model(case), "gguf", "--dtype", "f32", *arguments(case))
                self.assert_close(logits(path, inputs(case)["input_ids"].tolist()), expected(case)["logits"], HALF)

    def test_low_bit_blocks(self) -> None:
        for case in ["phi-lowbit-asym-int5", "llama-lowbit-qwen2-sym-int8"]:
            with self.subTest(case):
                path = self.convert(model(case), "gguf")
                self.assert_close(logits(path, inputs(case)["input_ids"].tolist()), expected(case)["logits"], INT8)

    def test_splits(self) -> None:
        case = "llama-3-tied"
        folder = self.scratch()
        relume("convert", model(case), folder, "--to", "gguf", "--dtype", "f32", "--shard-size", "10kB")
        first = min(folder.iterdir())
        self.assert_close(logits(first, inputs(case)["input_ids"].tolist()), expected(case)["logits"], HALF)

    def with_tokenizer(self, kind: str, rows: int, tokenizer: object) -> Path:
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
        return self.init({"model_type": kind, "vocab_size": rows, **sizes}, "gguf", "--tokenizer", tokenizer)

    def test_the_tokenizer_of_phi(self) -> None:
        name, text = "microsoft/phi-1_5", "def f(x):\n        return 12345  # Zürich\t\t<|endoftext|>"
        try:
            wanted = transformers.PreTrainedTokenizerFast.from_pretrained(name)(text).input_ids
        except OSError:
            self.skipTest(f"the hub does not serve {name}")
        path = self.with_tokenizer("phi", 51200, name)
        got = llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode(), special=True)
        self.assertEqual(got, wanted)

    def test_sentencepiece_goes_in_and_comes_out(self) -> None:
        prefix, text = self.scratch("tokenizer"), "def test(self):  return Zürich 你好"
        like_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        sentencepiece.SentencePieceTrainer.train(
            input=__file__, model_prefix=prefix, model_type="bpe", vocab_size=500, minloglevel=2, **like_llama
        )
        wanted = sentencepiece.SentencePieceProcessor(f"{prefix}.model").encode(text, add_bos=True)
        path = self.with_tokenizer("llama", 512, f"{prefix}.model")
        self.assertEqual(llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode()), wanted)
        back = sentencepiece.SentencePieceProcessor(str(self.convert(path, "hf") / "tokenizer.model"))
        self.assertEqual(back.encode(text, add_bos=True), wanted)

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
