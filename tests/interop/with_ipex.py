"""IPEX-LLM loads the low-bit folders, and its own quantiser writes the same tensors."""

from typing import Any

import torch
from ipex_llm.transformers import AutoModelForCausalLM

from support import INT8, Case

IDS = [5, 17, 80, 3, 41, 9, 60]


def config(kind: str) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": 96,
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 192,
        "initializer_range": 0.06,
        "tie_word_embeddings": kind == "llama",
    }


class Ipex(Case):
    def test_it_loads_and_computes(self) -> None:
        for kind, flags in [("phi", []), ("phi", ["--shard-size", "60kB"]), ("llama", []), ("qwen2", [])]:
            with self.subTest(kind, flags=flags), torch.inference_mode():
                folder = self.init(config(kind), "ipex-low-bit", *flags)
                got = AutoModelForCausalLM.load_low_bit(str(folder))(torch.tensor([IDS])).logits[0]
                self.assert_close(got.numpy(), self.logits(folder, IDS), INT8)

    def test_its_quantiser_agrees(self) -> None:
        source = self.init(config("phi"), "hf", "--dtype", "f16")
        for kind in ["sym_int4", "asym_int4", "sym_int5", "asym_int5", "sym_int8"]:
            with self.subTest(kind):
                ours, its = self.convert(source, "ipex-low-bit", "--quantize", kind), self.scratch()
                AutoModelForCausalLM.from_pretrained(str(source), load_in_low_bit=kind).save_low_bit(str(its))
                self.assertEqual((ours / "load_keys.json").read_text(), (its / "load_keys.json").read_text())
                got, wanted = (torch.load(folder / "pytorch_model.bin") for folder in [ours, its])
                self.assertEqual(
                    [(t.dtype, t.shape) for t in got.values()], [(t.dtype, t.shape) for t in wanted.values()]
                )
                # On Intel processors it fuses a multiply and an add, which moves a few codes in 100,000 by one step.
                moved = sum(int((got[name] != wanted[name]).sum()) for name in wanted)
                self.assertLess(moved, 2e-4 * sum(tensor.numel() for tensor in wanted.values()))
