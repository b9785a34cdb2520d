"""Samples answers under varied JSON schemas from a running `relume serve`, validates each, and times their decoding.

python3 examples/structured.py [--url http://127.0.0.1:8000] [--answers 200]

Each is followed by a free answer of as many tokens to the same message. It needs the package jsonschema.
"""

import argparse
import json
import time
import urllib.request
from dataclasses import dataclass

import jsonschema

Schema = dict[str, object]


def record(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def list_of(item: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def between(kind: str, least: float, most: float) -> Schema:
    return {"type": kind, "minimum": least, "maximum": most}


TEXT: Schema = {"type": "string"}
WORD: Schema = {"type": "string", "minLength": 2, "maxLength": 20}
TASKS: list[tuple[str, Schema]] = [
    ("Invent a person.", record(name=TEXT, age=between("integer", 0, 120), married={"type": "boolean"})),
    ("Name some rivers.", list_of(WORD, 2, 5)),
    ("Judge the review: The soup was cold.", record(why=TEXT, label={"enum": ["good", "bad", "très bien", None]})),
    ("Plan a meeting.", record(day=TEXT | {"format": "date"}, host=TEXT | {"format": "email"})),
    ("Place an order.", record(items=list_of(record(item=WORD, price=between("number", 0.5, 99.5)), 1, 3))),
    ("Give a part's code and bin.", record(code=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{4}$"}, bin={"multipleOf": 5})),
    ("Give a place.", {"type": "array", "prefixItems": [WORD, between("number", -90, 90)], "items": False}),
    ("Describe a shape.", {"anyOf": [record(radius={"type": "number"}), record(sides=between("integer", 3, 9))]}),
    ("Draw a family tree.", record(name=WORD, children=list_of({"$ref": "#"}, 0, 2))),
    ("Count some fruit.", {"type": "object", "additionalProperties": {"type": ["integer", "null"]}}),
]


@dataclass
class Answer:
    text: str
    is_finished: bool
    tokens: int
    seconds: float
    """From the first token to the last."""


def ask(url: str, message: str, seed: int, **fields: object) -> Answer:
    body = {"messages": [{"role": "user", "content": f"{message} Answer in JSON."}], "temperature": 1, "seed": seed}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        events = [(time.perf_counter(), json.loads(line[6:])) for line in reply if line.startswith(b"data: {")]
    (start, _), (end, last) = events[0], events[-1]
    if "error" in last:
        raise SystemExit(last["error"]["message"])
    choices = [chunk["choices"][0] for _, chunk in events[:-1]]
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return Answer(text, choices[-1]["finish_reason"] == "stop", last["usage"]["completion_tokens"], end - start)


def constrained(url: str, number: int) -> Answer:
    """Fails if the answer is finished and not valid."""
    message, schema = TASKS[number % len(TASKS)]
    answer = ask(
        url, message, number, max_tokens=96, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    if answer.is_finished:
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--answers", type=int, default=200)
    flags, bound, free = parser.parse_args(), [], []
    for number in range(flags.answers):
        bound.append(constrained(flags.url, number))
        free.append(ask(flags.url, TASKS[number % len(TASKS)][0], number, max_tokens=bound[-1].tokens, ignore_eos=True))
    print(f"{sum(answer.is_finished for answer in bound)} of {len(bound)} answers finished, and all of those are valid")
    rates = [sum(it.tokens - 1 for it in answers) / sum(it.seconds for it in answers) for answers in (bound, free)]
    print(f"{rates[0]:.1f} tokens/s under a schema, {rates[1]:.1f} without: {rates[0] / rates[1] - 1:+.1%}")


if __name__ == "__main__":
    main()
