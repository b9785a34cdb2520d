"""Generating, streaming, conversing, scoring and embedding."""

import logging
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import relume
from cases import FIXTURES, having, load_case, load_chatting, load_t5, path_of, read_json, sentence

PROMPTS = [sentence(number) for number in (3, 100, 2000, 40000, 9)]


@pytest.fixture(scope="module")
def t5() -> relume.Model:
    return load_t5()


@pytest.mark.parametrize("case", [case for case in having("case.json") if "greedy" in read_json(case)])
def test_greedy_answers_are_those_of_the_framework(case: str) -> None:
    greedy = read_json(case)["greedy"]
    model, prompt = load_case(case, exact=True), [int(token) for token in greedy["prompt"]]
    answer = model.generate(prompt, max_tokens=len(greedy["expected"]), ignore_eos=True)
    assert (answer.tokens, answer.prompt_tokens, answer.finish_reason) == (greedy["expected"], prompt, "length")


def test_many_prompts_in_any_form_get_what_each_gets_alone(t5: relume.Model) -> None:
    alone = [t5.generate(prompt, max_tokens=8, temperature=2, seed=5 + at) for at, prompt in enumerate(PROMPTS)]
    ids = [t5.encode(prompt) for prompt in PROMPTS]
    forms: list[Any] = [PROMPTS, iter(PROMPTS), np.array(PROMPTS), ids, [np.array(row) for row in ids]]
    forms += [
        pd.Series(PROMPTS, index=["columns", *"bcde"]),
        pa.chunked_array([PROMPTS]),
        dict(enumerate(PROMPTS)).values(),
    ]
    for form in forms:
        assert t5.generate(form, batch=2, max_tokens=8, temperature=2, seed=5) == alone
    assert [t5.decode(row) for row in ids] == PROMPTS
    assert t5.generate(iter([])) == []


def test_what_would_be_read_as_its_labels_or_letters_is_not(t5: relume.Model) -> None:
    table, pairs = {"prompt": PROMPTS}, pd.DataFrame([[5, 1], [6, 1]])
    calls: list[Any] = [t5.generate, t5.embed, t5.decode, lambda given: t5.score("ja", given)]
    for call in calls:
        for given in pd.DataFrame(table), pa.table(table), pairs:
            with pytest.raises(relume.InputError, match=r"give one column, as table\[('prompt'|0)\]"):
                call(given)
        for other in table, frozenset(PROMPTS), pd.Series([True, False]):
            with pytest.raises(TypeError, match="a prompt is a text"):
                call(other)
    with pytest.raises(relume.InputError, match="item 0 is nan"):
        t5.generate(pd.Series([math.nan, "ja"]))
    scalar: Any = np.array(PROMPTS[1])
    np.testing.assert_array_equal(t5.embed(scalar), t5.embed(PROMPTS[1]), strict=True)


def test_t5s_padding_changes_nothing(t5: relume.Model) -> None:
    ids = [t5.encode(prompt) for prompt in PROMPTS]
    longest = max(map(len, ids))
    for padded in [row + [0] * (longest - len(row)) for row in ids], [[0] * (longest - len(row)) + row for row in ids]:
        assert t5.generate(padded, max_tokens=6) == t5.generate(ids, max_tokens=6)
        assert t5.score(padded, padded) == t5.score(ids, ids)
        np.testing.assert_array_equal(t5.embed(np.array(padded)), t5.embed(ids))


def test_a_stream_adds_up_to_the_answer(t5: relume.Model) -> None:
    options: relume.GenerateOptions = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2}
    stream, whole = t5.stream(PROMPTS[1], **options), t5.generate(PROMPTS[1], **options)
    deltas = list(stream)
    assert len(deltas) == 12 and stream.completion == whole
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.logprobs] == whole.logprobs
    assert [next(iter(token.top)) for token in whole.logprobs] == whole.tokens
    likelihood = t5.score(whole.prompt_tokens, whole.tokens).log_likelihood
    assert sum(token.logprob for token in whole.logprobs) == pytest.approx(likelihood, abs=1e-3)


def test_a_stop_may_be_one_text_or_several(t5: relume.Model) -> None:
    text = t5.generate(PROMPTS[1], max_tokens=12, ignore_eos=True).text
    assert text
    for stop in text[-2:], ["never", text[-2:]]:
        answer = t5.generate(PROMPTS[1], max_tokens=12, ignore_eos=True, stop=stop)
        assert (answer.text, answer.finish_reason) == (text[: text.index(text[-2:])], "stop")


def test_a_conversation_answers_as_its_messages_do(tmp_path: Path) -> None:
    model = load_chatting(tmp_path)
    chat, messages = model.chat("ole kiva"), [{"role": "system", "content": "ole kiva"}]
    answers = []
    for text in "hei", "the kirja":
        with pytest.raises(relume.ContextFullError):
            chat.send("kirja " * 600)
        messages.append({"role": "user", "content": text})
        answers.append(chat.send(text, max_tokens=5))
        assert answers[-1] == model.generate(messages, max_tokens=5)
        assert answers[-1].prompt_tokens == model.encode(messages)
        messages.append({"role": "assistant", "content": answers[-1].text or ""})
    chat.clear()
    assert "".join(delta.text for delta in chat.stream("hei", max_tokens=5)) == answers[0].text


def test_a_turn_that_is_stopped_is_forgotten(tmp_path: Path) -> None:
    model = load_chatting(tmp_path, context=1_000_000)
    chat = model.chat()
    with chat.stream("on uusi", max_tokens=999_000, ignore_eos=True) as stream:
        next(stream)
    assert list(stream) == [] and stream.completion is None
    assert chat.send("hei", max_tokens=3) == model.chat().send("hei", max_tokens=3)


def test_scores_and_vectors_follow_from_one_pass(t5: relume.Model) -> None:
    prompt, target = t5.encode(PROMPTS[2]), t5.encode(PROMPTS[1])
    outputs = t5.forward({"input_ids": prompt, "decoder_input_ids": [0, *target[:-1]]})
    logits = outputs["logits"].astype(np.float64)
    likelihood = (logits[range(len(target)), target] - np.log(np.exp(logits).sum(axis=1))).sum()
    scores = t5.score(PROMPTS, PROMPTS[1], batch=2)
    assert scores[2] == t5.score(PROMPTS[2], PROMPTS[1]) == t5.score(PROMPTS, [PROMPTS[1]] * 5)[2]
    assert scores[2].log_likelihood == pytest.approx(likelihood, abs=1e-4)
    assert scores[2].perplexity == pytest.approx(math.exp(-likelihood / len(target)), rel=1e-4)

    assert t5.score(PROMPTS[2], PROMPTS)[1] == scores[2]

    assert t5.embed(iter([])).shape == (0, outputs["encoder_output"].shape[1])
    states = outputs["encoder_output"]
    np.testing.assert_allclose(t5.embed(PROMPTS, batch=2)[2], states.mean(axis=0), atol=1e-5)
    last = t5.embed(PROMPTS[2], pooling="last", normalize=True)
    np.testing.assert_allclose(last, states[-1] / np.linalg.norm(states[-1]), atol=1e-5, strict=True)


def test_ids_alone_are_scored_after_the_first(tmp_path: Path) -> None:
    model, messages = load_chatting(tmp_path), [{"role": "user", "content": "hei"}]
    assert model.score(model.encode("the kirja on uusi")) == model.score("the kirja on uusi")
    np.testing.assert_array_equal(model.embed(messages), model.embed(model.encode(messages)))


def test_guesses_change_no_answer() -> None:
    path, prompt = path_of("llama-3-tied"), [5, 15, 39, 5, 15]
    expected = relume.load(path).generate(prompt, max_tokens=20)
    assert relume.load(path, lookup=True).generate(prompt, max_tokens=20) == expected
    assert relume.load(path, draft=path).generate(prompt, max_tokens=20) == expected
    with pytest.raises(relume.InputError):
        relume.load(path, draft=path_of("t5-mt5"))


def test_warnings_go_to_the_logger_with_keywords_for_flags(caplog: pytest.LogCaptureFixture) -> None:
    relume.load(path_of("llama-3-tied"), quantize="q4")
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.name == "relume" and warning.getMessage().startswith('quantize="q4" makes a model this small')


def test_every_listed_device_gives_the_same_answer() -> None:
    greedy, devices = read_json("llama-3-tied")["greedy"], relume.devices()
    assert devices[0].device == "cpu"
    for device in devices:
        model = relume.load(path_of("llama-3-tied"), device=device.device)
        assert model.generate(list(map(int, greedy["prompt"])), max_tokens=4).tokens == greedy["expected"][:4]


def test_only_keywords_that_are_given_overrule_the_generation_config(tmp_path: Path) -> None:
    shutil.copytree(path_of("t5-hf-v10-bin"), tmp_path, dirs_exist_ok=True)
    prompt, plain = [77, 28, 29, 31, 69, 1], relume.load(path_of("t5-hf-v10-bin"))
    rules = '{"num_beams": 3, "early_stopping": "never", "no_repeat_ngram_size": 1, "max_new_tokens": 9}'
    (tmp_path / "generation_config.json").write_text(rules)
    ruled = relume.load(tmp_path)
    expected = plain.generate(prompt, beams=3, early_stopping="never", no_repeat_ngram_size=1, max_tokens=9)
    assert ruled.generate(prompt, beams=None).tokens == expected.tokens
    overruled = ruled.generate(prompt, beams=1, no_repeat_ngram_size=0, max_tokens=20)
    assert overruled.tokens == plain.generate(prompt, max_tokens=20).tokens


def test_reasoning_is_kept_apart_from_the_answer(tmp_path: Path) -> None:
    for folder in (path_of("llama-3-tied"), FIXTURES / "reasoning"):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    chat = relume.load(tmp_path).chat()
    answer = chat.send("hi")
    assert (answer.reasoning, answer.text) == ("why", "so")
    deltas = list(chat.stream("hi"))
    assert ("".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)) == ("why", "so")
