"""transformers loads the folders without a complaint, and computes what the source's framework did."""

from pathlib import Path
from typing import Any

import torch
import transformers

from support import FLOAT, QWEN3_AND_GEMMA, Case, arguments, expected, inputs, model

TEXT = "It's 12345 o'clock  in Zürich!\n\n1. 你好"


class Transformers(Case):
    def load(self, kind: str, folder: Path) -> Any:  # noqa: ANN401
        loaded, info = getattr(transformers, kind).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        self.assertFalse(any(info.values()), info)
        return loaded

    def assert_computes(self, kind: str, folder: Path, case: str, output: str = "logits") -> None:
        given = {name: torch.tensor(ids).long()[None] for name, ids in inputs(case).items()}
        with torch.no_grad():
            self.assert_close(self.load(kind, folder)(**given)[0][0].numpy(), expected(case)[output], FLOAT)

    def test_t5(self) -> None:
        for case in ["t5-x-scanned", "t5-orbax-ocdbt", "t5-flax-v11", "t5-hf-v10-bin", "t5-hf-umt5-bf16", "t5-mt5"]:
            with self.subTest(case):
                self.assert_computes("AutoModelForSeq2SeqLM", self.convert(model(case), "hf"), case)
        encoder = self.convert(model("t5-encoder"), "hf")
        self.assert_computes("AutoModelForTextEncoding", encoder, "t5-encoder", "encoder_output")

    def test_phi_and_llama(self) -> None:
        for case in ["phi-gguf-fused", "phi-head-norms", "phi-lowbit-asym-int5", "llama-lowbit-qwen2-sym-int8"]:
            with self.subTest(case):
                folder = self.convert(model(case), "hf", "--shard-size", "40kB")
                self.assert_computes("AutoModelForCausalLM", folder, case)
        for case in ["llama-3-tied", "llama-gguf-q8-0", "llama-mistral-window", "llama-phi3-longrope"]:
            for source in [model(case), self.convert(model(case), "gguf")]:
                with self.subTest(case, source=source):
                    self.assert_computes("AutoModelForCausalLM", self.convert(source, "hf"), case)

    def test_qwen3_and_gemma(self) -> None:
        for case in QWEN3_AND_GEMMA:
            folder = self.convert(model(case), "hf", *arguments(case))
            for way, source in [
                ("straight", folder),
                ("through GGUF", self.convert(self.convert(folder, "gguf"), "hf")),
            ]:
                with self.subTest(case, way=way):
                    self.assert_computes("AutoModelForCausalLM", source, case)

    def test_torch_loads_a_pth(self) -> None:
        (original,) = model("rwkv6-pth").glob("*.pth")
        written = self.convert(self.convert(original, "hf"), "pytorch")
        torch.testing.assert_close(torch.load(written, mmap=True), torch.load(original), rtol=0, atol=0)

    def test_flan_t5_answers_after_t5x(self) -> None:
        folder = self.convert(self.convert(self.from_hub("google/flan-t5-small"), "t5x"), "hf")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer("Translate English to German: The house is wonderful.", return_tensors="pt")
        original = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
        answers = [own.generate(**prompt) for own in [self.load("AutoModelForSeq2SeqLM", folder), original]]
        self.assertEqual(answers[0].tolist(), answers[1].tolist())
        self.assertEqual(tokenizer("<extra_id_0>").input_ids, [32099, 1])

    def test_a_tokenizer_comes_back_out_of_gguf(self) -> None:
        name = self.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
        folder = self.convert(self.convert(name, "gguf"), "hf")
        chat = [{"role": "user", "content": TEXT}]
        ours = transformers.AutoTokenizer.from_pretrained(folder)
        original = transformers.PreTrainedTokenizerFast.from_pretrained(name)
        self.assertEqual(ours.apply_chat_template(chat)["input_ids"], original.apply_chat_template(chat)["input_ids"])
        self.assertEqual(ours.decode(ours(TEXT).input_ids), TEXT)
