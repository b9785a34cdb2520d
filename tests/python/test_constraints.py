"""Constraints and tools, with a model whose weights are random."""

import json
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

import relume
from cases import FIXTURES, load_t5

HELLO = [{"role": "user", "content": "Hi"}]


class Weather(BaseModel):
    city: Literal["Oslo", "Köln"]
    days: int = Field(ge=1, le=7)


@pytest.fixture(scope="module")
def speller(tmp_path_factory: pytest.TempPathFactory) -> relume.Model:
    folder = tmp_path_factory.mktemp("speller") / "model"
    relume.init(FIXTURES / "tools/config.json", folder)
    return relume.load(folder)


def test_a_schema_is_a_model_a_dict_or_a_text(speller: relume.Model) -> None:
    forms = [Weather, Weather.model_json_schema(), json.dumps(Weather.model_json_schema())]
    first, *others = [speller.generate(["a", "b", "c"], json_schema=form, temperature=1, seed=1) for form in forms]
    assert others == [first, first]
    assert len({Weather.model_validate_json(answer.text or "").model_dump_json() for answer in first}) > 1


def test_patterns_choices_and_the_n_best(speller: relume.Model) -> None:
    assert speller.chat().send("Hi", regex="é{3}").text == "ééé"
    answer = load_t5().generate("hei", choices=["on", "in"], n_best=2, beams=8)
    assert {beam.text for beam in answer.beams} == {"on", "in"} and answer.beams[0].score >= answer.beams[1].score


def test_a_call_streams_and_goes_back_as_it_is(speller: relume.Model) -> None:
    tools = [{"type": "function", "function": {"name": "weather", "parameters": Weather}}]
    stream = speller.stream(HELLO, tools=tools, tool_choice="weather")
    arguments = "".join(call.arguments for delta in stream for call in delta.tool_calls)
    answer = stream.completion
    assert answer and answer.finish_reason == "tool_calls"
    assert answer.tool_calls == [relume.ToolCall("weather", arguments)]
    city = Weather.model_validate_json(arguments).city
    turns: list[Any] = [{"role": "assistant", "tool_calls": answer.tool_calls}, {"role": "tool", "content": "rain"}]
    prompt = speller.decode(speller.generate(HELLO + turns, tools=tools, max_tokens=1).prompt_tokens)
    assert f'"arguments": {{"city": "{city}"' in prompt and prompt.endswith("tool\nrainassistant\n")


def test_a_started_answer_goes_on(speller: relume.Model) -> None:
    started = [*HELLO, {"role": "assistant", "content": "So"}]
    assert speller.generate(started, continue_final_message=True, max_tokens=1).prompt_tokens[-2:] == list(b"So")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"regex": "a", "choices": ["a"]}, "only one of"),
        ({"choices": "yes"}, "choices cannot be read"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools is for a chat"),
    ],
)
def test_what_cannot_apply_is_refused(speller: relume.Model, options: dict[str, Any], said: str) -> None:
    with pytest.raises(relume.InputError, match=said):
        speller.generate("Hi", **options)
