"""Structured answers and tools through the `openai` package and LangChain.

A model with random weights has no wish to call anything, so there the requests insist.
"""

import json
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import openai
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from serving import Server, ServerCase, running
from support import FIXTURES, relume
from with_openai import client

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    is_good: bool | None


class Owner(BaseModel):
    """Someone with pets."""

    name: str = Field(max_length=8)
    pet: Cat | Dog = Field(discriminator="kind")


class Weather(BaseModel):
    """Tells the weather in a city."""

    city: Literal["Oslo", "Köln"]
    days: int = Field(ge=1, le=7)


class Clients(ServerCase):
    def setUp(self) -> None:
        speller = self.scratch()
        relume("init", FIXTURES / "tools/config.json", speller)
        self.server = self.enterContext(running(speller))

    def langchain(self, server: Server, **options: object) -> Any:  # noqa: ANN401
        return ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused", model="any", max_retries=0, **options)

    def test_parse(self) -> None:
        chat = self.enterContext(client(self.server)).chat.completions
        asked = {"model": "", "messages": [QUESTION], "response_format": Owner, "temperature": 1, "seed": 1}
        owners = [choice.message.parsed for choice in chat.parse(**asked, n=8).choices]
        self.assertEqual({type(owner.pet) for owner in owners}, {Cat, Dog})
        with chat.stream(**asked) as stream:
            self.assertEqual(stream.get_final_completion().choices[0].message.parsed, owners[0])
        self.assertRaises(openai.LengthFinishReasonError, chat.parse, **asked, max_tokens=3)

    def test_a_tool_loop(self) -> None:
        chat = self.enterContext(client(self.server)).chat.completions
        messages: list[object] = [QUESTION]
        asked = {"model": "", "messages": messages, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 1}
        prompts, counts = [], []
        for seed in range(4):
            reply = chat.parse(**asked, tool_choice="required", seed=seed)
            with chat.stream(**asked, tool_choice="required", seed=seed) as stream:
                streamed = stream.get_final_completion().choices[0]
            calls = reply.choices[0].message.tool_calls
            for choice in reply.choices[0], streamed:
                self.assertEqual((choice.finish_reason, choice.message.content or None), ("tool_calls", None))
                self.assertEqual(len({call.id for call in choice.message.tool_calls}), len(calls))
                arguments = [call.function.parsed_arguments for call in choice.message.tool_calls]
                self.assertEqual(arguments, [Weather.model_validate_json(call.function.arguments) for call in calls])
            messages.append(reply.choices[0].message)
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
            prompts.append(reply.usage.prompt_tokens)
            counts.append(len(calls))
        self.assertEqual(prompts, sorted(set(prompts)))
        self.assertGreater(max(counts), 1)
        last = chat.create(**asked, tool_choice="none", max_tokens=5, seed=0).choices[0].message
        self.assertTrue(last.content and not last.tool_calls)

    def test_langchains_structured_output(self) -> None:
        model = self.langchain(self.server, temperature=1, seed=2)
        for method in "json_schema", "function_calling":
            structured = model.with_structured_output(Owner, method=method)
            owner = structured.invoke("Invent an owner.")
            self.assertIsInstance(owner, Owner)
            self.assertEqual(list(structured.stream("Invent an owner."))[-1], owner)

    def test_langchains_tools(self) -> None:
        model = self.langchain(self.server, max_tokens=200)
        bound = model.bind_tools([Owner, Weather], tool_choice="Weather")
        question = HumanMessage(QUESTION["content"])
        reply, (first, *chunks) = bound.invoke([question]), bound.stream([question])
        [call], [streamed] = reply.tool_calls, sum(chunks, first).tool_calls
        self.assertEqual((call["name"], call["args"]), ("Weather", Weather(**streamed["args"]).model_dump()))
        after = model.bind_tools([Owner, Weather]).invoke(
            [question, reply, ToolMessage("rain", tool_call_id=call["id"])]
        )
        self.assertGreater(after.usage_metadata["input_tokens"], reply.usage_metadata["total_tokens"])


class TrainedModels(ServerCase):
    def test_every_finished_answer_is_valid(self) -> None:
        server = self.enterContext(running(self.from_hub(SMOL), "--quantize", "q8"))
        constrained = runpy.run_path(str(FIXTURES.parents[1] / "examples/structured.py"))["constrained"]
        with ThreadPoolExecutor(16) as clients:
            answers = list(clients.map(lambda number: constrained(server.url, number), range(200)))
        self.assertGreater(sum(answer.is_finished for answer in answers), 150)

    def test_sixteen_choices_share_a_long_prompt(self) -> None:
        server = self.enterContext(running(self.from_hub(SMOL)))
        prompt = list(range(1000, 3000))
        reply = self.enterContext(client(server)).completions.create(model="", prompt=prompt, n=16, max_tokens=16)
        self.assertEqual(len(reply.choices), 16)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]
        self.assertLess(1024 * int(peak), 600e6)

    def test_t5_keeps_to_what_it_can_spell(self) -> None:
        chat = self.enterContext(client(self.enterContext(running(self.from_hub("google/flan-t5-small"))))).chat

        def ask(**form: object) -> str:
            messages = [{"role": "user", "content": "Is this review positive or negative? I loved every minute."}]
            return str(
                chat.completions.create(model="", messages=messages, response_format=form).choices[0].message.content
            )

        self.assertEqual(ask(type="choices", choices=["negative", "positive"]), "positive")
        schema = {"type": "array", "items": {"enum": ["positive", "negative"]}, "minItems": 1, "maxItems": 1}
        self.assertIn(json.loads(ask(type="json_schema", json_schema={"schema": schema})), [["positive"], ["negative"]])
        with self.assertRaisesRegex(openai.BadRequestError, "cannot spell"):
            ask(type="json_object")
