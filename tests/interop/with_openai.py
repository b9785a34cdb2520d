"""The `openai` package against `relume serve`, with the command's own answers as the reference."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openai

from serving import TOKENIZER, Server, ServerCase, running
from support import model, relume

T5, PHI, RWKV = "t5-hf-v10-bin", "phi-lowbit-asym-int5", "rwkv6-pth"
PROMPTS = ["the kirja on uusi", "hei", "ja sininen talo"]
HELLO = [{"role": "user", "content": "hei"}]


def client(server: Server, key: str = "unused") -> Any:  # noqa: ANN401
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def command(name: str, case: str, *words: object) -> dict[str, Any]:
    answer: dict[str, Any] = json.loads(relume(name, model(case), *words, *TOKENIZER, "--json"))
    return answer


class OpenAI(ServerCase):
    def connect(self, case: str, *flags: object) -> Any:  # noqa: ANN401
        return self.enterContext(client(self.serve(case, *flags)))

    def test_completions_are_those_of_run(self) -> None:
        for case in [T5, PHI, "llama-mistral-window", RWKV, "rwkv6-ncnn-edited-op"]:
            with self.subTest(case):
                api, alone = self.connect(case), [command("run", case, prompt, "--max-tokens", 9) for prompt in PROMPTS]
                for prompts in [PROMPTS, [answer["prompt_tokens"] for answer in alone]]:
                    reply = api.completions.create(model="", prompt=prompts, max_tokens=9)
                    self.assertEqual(
                        [(choice.index, choice.text, choice.finish_reason) for choice in reply.choices],
                        [(index, answer["text"], answer["finish_reason"]) for index, answer in enumerate(alone)],
                    )
                    self.assertEqual(reply.usage.prompt_tokens, sum(len(answer["prompt_tokens"]) for answer in alone))
                    self.assertEqual(reply.usage.completion_tokens, sum(len(answer["tokens"]) for answer in alone))
                self.assertGreater(reply.usage.prompt_tokens_details.cached_tokens, 0)

    def test_seeds_and_n(self) -> None:
        reply = self.connect(PHI).completions.create(model="", prompt="hei", max_tokens=8, n=3, seed=5, top_p=0.9)
        flags = ["hei", "--max-tokens", 8, "--top-p", 0.9, "--seed"]
        alone = [command("run", PHI, *flags, seed)["text"] for seed in [5, 6, 7]]
        self.assertEqual([choice.text for choice in reply.choices], alone)
        self.assertEqual(len(set(alone)), 3)

    def test_a_stream_adds_up_to_the_whole(self) -> None:
        api = self.connect(PHI)
        asked: dict[str, Any] = {"model": "", "prompt": PROMPTS, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
        plain = api.completions.create(**asked).choices[0].text
        asked |= {"stop": plain[9:13], "echo": True, "logprobs": 2}
        whole = api.completions.create(**asked)
        self.assertEqual(whole.choices[0].text, PROMPTS[0] + plain[: plain.index(plain[9:13])])
        self.assertEqual(whole.choices[0].finish_reason, "stop")
        *chunks, last = api.completions.create(**asked, stream=True, stream_options={"include_usage": True})
        self.assertEqual((last.choices, last.usage), ([], whole.usage))
        for choice in whole.choices:
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            self.assertEqual("".join(part.text for part in own), choice.text)
            self.assertEqual([part.finish_reason for part in own if part.finish_reason], [choice.finish_reason])
            for field in ["tokens", "token_logprobs", "top_logprobs", "text_offset"]:
                joined = [entry for part in own for entry in getattr(part.logprobs, field)]
                self.assertEqual(joined, getattr(choice.logprobs, field))

    def test_an_echo_scores_its_prompt(self) -> None:
        reply = self.connect(PHI).completions.create(model="", prompt=PROMPTS[0], max_tokens=0, echo=True, logprobs=1)
        text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
        self.assertEqual((text, reply.usage.completion_tokens, logprobs.token_logprobs[0]), (PROMPTS[0], 0, None))
        self.assert_close(sum(logprobs.token_logprobs[1:]), command("score", PHI, PROMPTS[0])["log_likelihood"], 1e-5)
        self.assertEqual(
            [
                text[offset:].startswith(token)
                for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True)
            ][2:],
            [True] * (len(logprobs.tokens) - 2),
        )

    def test_chat(self) -> None:
        for case in [T5, PHI, RWKV]:
            with self.subTest(case):
                chat = self.connect(case).chat.completions
                reply = chat.create(model="", messages=HELLO, max_completion_tokens=6, logprobs=True, top_logprobs=3)
                message, logprobs = reply.choices[0].message, reply.choices[0].logprobs.content
                self.assertEqual((message.role, len(logprobs)), ("assistant", reply.usage.completion_tokens))
                for entry in logprobs:
                    self.assertEqual((len(entry.top_logprobs), entry.top_logprobs[0].logprob), (3, entry.logprob))
                self.assertEqual(b"".join(bytes(entry.bytes) for entry in logprobs).decode(), message.content)
                if case == T5:
                    self.assertEqual(message.content, command("run", T5, "hei", "--max-tokens", 6)["text"])

                parts = [{"role": "user", "content": [{"type": "text", "text": "hei"}]}]
                with chat.stream(model="", messages=parts, max_tokens=6) as stream:
                    streamed = stream.until_done().current_completion_snapshot
                self.assertEqual(streamed.choices[0].message.content, message.content)
                turns = [{"role": "developer", "content": "ole"}, *HELLO, message, *HELLO]
                self.assertEqual(len(chat.create(model="", messages=turns, max_tokens=2, n=2).choices), 2)

    def test_embeddings_are_those_of_embed(self) -> None:
        for case in [T5, "t5-encoder", PHI, RWKV]:
            api, alone = self.connect(case), [command("embed", case, text, "--normalize") for text in PROMPTS]
            # Left to itself, the client asks for base64.
            for more in [{}, {"encoding_format": "float"}]:
                vectors = [entry.embedding for entry in api.embeddings.create(model="", input=PROMPTS, **more).data]
                np.testing.assert_array_equal(*np.array([vectors, [each["embedding"] for each in alone]], np.float32))

    def test_models_keys_and_errors(self) -> None:
        server = self.serve(T5, "--name", "owner/tiny", "--api-key", "sesame")
        api = self.enterContext(client(server, "sesame"))
        self.assertEqual([entry.id for entry in api.models.list()], [api.models.retrieve("owner/tiny").id])
        self.assertRaises(openai.NotFoundError, api.models.retrieve, "other")
        self.assertRaises(openai.AuthenticationError, self.enterContext(client(server)).models.list)
        with self.assertRaises(openai.BadRequestError) as raised:
            api.completions.create(model="", prompt="hei", suffix="!")
        self.assertEqual((raised.exception.param, raised.exception.code), ("suffix", "unsupported_parameter"))
        with self.assertRaises(openai.BadRequestError) as raised:
            api.completions.create(model="", prompt=[5] * 5000, stream=True)
        self.assertEqual(raised.exception.code, "context_length_exceeded")

    def test_a_second_signal_ends_a_stream_with_an_error(self) -> None:
        server = self.serve(RWKV)
        api, endless = self.enterContext(client(server)), {"max_tokens": 10**7, "extra_body": {"ignore_eos": True}}
        stream = api.completions.create(model="", prompt="hei", stream=True, **endless)
        with self.assertRaisesRegex(openai.APIError, "shutting down"):
            for count, _ in enumerate(stream):
                if count % 500 == 0:
                    server.process.send_signal(signal.SIGINT)
        self.assertEqual(server.process.wait(60), 0)

    def test_sixteen_clients_get_the_answers_that_one_does(self) -> None:
        name = self.from_hub("google/flan-t5-small")
        api = self.enterContext(client(self.enterContext(running(name))))

        def ask(number: int) -> str:
            messages = [{"role": "user", "content": f"Translate English to German: I have {number} books."}]
            return str(api.chat.completions.create(model=name, messages=messages).choices[0].message.content)

        with ThreadPoolExecutor(16) as clients:
            together = list(clients.map(ask, range(2, 18)))
        self.assertEqual(together, [ask(number) for number in range(2, 18)])
        self.assertTrue(all(answer.startswith("Ich ") for answer in together), together)
