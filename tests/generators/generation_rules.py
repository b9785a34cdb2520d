"""Writes tests/fixtures/generation-rules.jsonl: what transformers answers under each rule of generation_config.json."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODELS = {
    "t5-hf-v10-bin": transformers.AutoModelForSeq2SeqLM,
    "llama-mistral-window": transformers.AutoModelForCausalLM,
}
PROMPTS = [[17, 28, 29, 31, 10, 35, 7, 40, 14, 1], [9], [5, 6, 7, 5, 6, 27], [30, 4, 22]]
NEW_TOKENS = 16

Rules = dict[str, Any]


def answers(name: str, rules: Rules) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FIXTURES / name / "model", folder, dirs_exist_ok=True)
        path = Path(folder) / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | rules))
        model = MODELS[name].from_pretrained(folder, dtype=torch.float32)
    limit = {} if {"max_length", "max_new_tokens"} & rules.keys() else {"max_new_tokens": NEW_TOKENS}
    found = []
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        # transformers 5 sizes T5's cache by the encoder's depth, and this decoder is deeper.
        output = model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=False, **limit)[0].tolist()
        found.append(output[1 if model.config.is_encoder_decoder else len(prompt) :])
    return found


def variants(plain: list[list[int]]) -> Iterator[tuple[Rules, Rules]]:
    """Rules that bear on the plain answers, each after the rules that it needs to have an effect."""
    a, b, c, d = plain[0][:4]
    ends = {"eos_token_id": sorted({c, plain[1][3], plain[2][5]})}
    for search in [{}, {"num_beams": 3}]:
        yield search, {"suppress_tokens": [b, d, 9999]}
        yield search, {"begin_suppress_tokens": [answer[0] for answer in plain]}
        yield search | {"forced_bos_token_id": plain[1][0]}, {"begin_suppress_tokens": plain[1][1:3]}
        yield search | ends, {"bad_words_ids": [[a, b], plain[1][:3], [c], [PROMPTS[2][-1], plain[2][0]]]}
        yield search, {"sequence_bias": [[[a], -1.5], [[b, 11], 6.0], [[11], 0.5]], "repetition_penalty": 1.2}
        yield search, {"forced_bos_token_id": 12}
        yield search, {"forced_eos_token_id": 3, "max_length": 13}
        yield search, {"max_new_tokens": 5}
        yield search | ends, {"min_length": 12}
        yield search | ends | {"min_length": 14}, {"min_new_tokens": 6}
        yield search, {"no_repeat_ngram_size": 2}
        yield search, {"encoder_no_repeat_ngram_size": 1}
        yield search, {"repetition_penalty": 1.7}
        yield search, {"encoder_repetition_penalty": 2.5}
        yield search, {"exponential_decay_length_penalty": [3, 1.6]}
    yield {}, {"num_beams": 4}
    yield {"num_beams": 3, "repetition_penalty": 3.0, "suppress_tokens": [a, b]}, {"renormalize_logits": True}
    for length_penalty in [-0.5, 2.0]:
        yield ends | {"num_beams": 3}, {"length_penalty": length_penalty}
    for early_stopping in [True, "never"]:
        yield ends | {"num_beams": 2, "length_penalty": 1.5}, {"early_stopping": early_stopping}


def main() -> None:
    lines = []
    for name in MODELS:
        for needed, rule in variants(answers(name, {})):
            found = answers(name, needed | rule)
            # A case whose rule changes no answer would test nothing.
            if found != answers(name, needed):
                case = {"model": name, "rules": needed | rule, "prompts": PROMPTS, "answers": found}
                lines.append(json.dumps(case, separators=(",", ":")) + "\n")
    (FIXTURES / "generation-rules.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
