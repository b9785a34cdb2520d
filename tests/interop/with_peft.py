"""PEFT and transformers load what relume trains, and compute what relume does."""

from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import save_file

from support import FLOAT, Case, model, read, relume

IDS = np.random.default_rng(0).integers(3, 48, (2, 12))


class Peft(Case):
    def train(self, source: Path, batch: dict[str, Any], *flags: object) -> Path:
        data, out = self.scratch("batch.safetensors"), self.scratch()
        save_file(batch, data)
        relume("train", source, "--data", data, "--out", out, "--steps", 3, "--learning-rate", 0.02, *flags)
        return out

    def load(self, kind: str, folder: Path) -> Any:  # noqa: ANN401
        return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def assert_computes(self, loaded: Any, trained: Path, before: Any, **ids: Any) -> None:  # noqa: ANN401
        given, made = self.scratch(), self.scratch()
        save_file(ids, given)
        relume("forward", trained, "--exact", "--inputs", given, "--outputs", made)
        with torch.no_grad():
            tensors = {name: torch.tensor(own)[None] for name, own in ids.items()}
            theirs, untrained = (own.eval()(**tensors).logits[0].numpy() for own in (loaded, before))
        self.assert_close(read(made)["logits"], theirs, FLOAT)
        self.assertGreater(np.abs(theirs - untrained).max(), 0.01)

    def test_decoders(self) -> None:
        kind = "AutoModelForCausalLM"
        # Phi-3 fuses matrices that relume adapts apart, and a GGUF has other names and another order of rows.
        for case in ["llama-3-tied", "llama-phi3-longrope", "llama-gguf-q8-0", "phi-gguf-fused", "qwen3", "gemma-2"]:
            base, batch = self.convert(model(case), "hf"), {"input_ids": IDS, "labels": IDS.copy()}
            with self.subTest(case, method="LoRA"):
                out = self.train(model(case), batch, "--lora", 2)
                adapted = peft.PeftModel.from_pretrained(self.load(kind, base), out)
                self.assert_computes(adapted, out, self.load(kind, base), input_ids=IDS[0])
            with self.subTest(case, method="whole"):
                out = self.train(model(case), batch)
                self.assert_computes(self.load(kind, out), out, self.load(kind, base), input_ids=IDS[0])

    def test_t5(self) -> None:
        kind, base = "AutoModelForSeq2SeqLM", self.convert(model("t5-flax-v11"), "hf")
        batch = {"encoder_input_tokens": IDS, "decoder_target_tokens": IDS[::-1].copy()}
        ids = {"input_ids": IDS[0], "decoder_input_ids": IDS[1]}
        out = self.train(base, batch, "--lora", 2)
        self.assert_computes(peft.AutoPeftModelForSeq2SeqLM.from_pretrained(out), out, self.load(kind, base), **ids)
        out = self.train(base, batch, "--optimizer", "adamw")
        self.assert_computes(self.load(kind, out), out, self.load(kind, base), **ids)
