"""Headless Chromium uses the server's page, steered through its DevTools protocol."""

import json
import os
import subprocess
import unittest
import urllib.request
from typing import Any

import numpy as np
from PIL import Image
from websockets.sync.client import connect

from serving import TOKENIZER, ServerCase
from support import model, relume
from with_chromium import CHROMIUM, FLAGS

HELPERS = """
const $ = (selector) => document.querySelector(selector);
const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
const until = async (holds) => { while (!holds()) await new Promise((wake) => setTimeout(wake, 10)); };
const tab = (name) => [...$("#tabs").children].find((button) => button.textContent === name).click();
const begin = (text) => { $("#ask textarea").value = text; $("#send").click(); };
const ask = (text) => { begin(text); return until(() => $("#send").textContent === "Send"); };
"""
SHOWN = 'await until(() => $("main")?.hidden === false);'


@unittest.skipUnless(CHROMIUM, "Chromium is not on PATH")
class Page(ServerCase):
    def visit(self, url: str) -> None:
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        profile = [f"--user-data-dir={self.scratch()}", "--remote-debugging-port=0"]
        command = [str(CHROMIUM), *FLAGS, *as_root, *profile, "about:blank"]
        browser = self.enterContext(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        assert browser.stderr
        self.addCleanup(browser.communicate)
        self.addCleanup(browser.terminate)
        address = next(line for line in browser.stderr if line.startswith("DevTools listening")).split("/")[2]
        with urllib.request.urlopen(urllib.request.Request(f"http://{address}/json/new", method="PUT")) as reply:
            self.tab = self.enterContext(connect(json.load(reply)["webSocketDebuggerUrl"], max_size=None))
        self.send("Page.navigate", url=url)

    def send(self, method: str, **params: object) -> dict[str, Any]:
        self.tab.send(json.dumps({"id": 1, "method": method, "params": params}))
        while "id" not in (message := json.loads(self.tab.recv(timeout=120))):
            pass
        return dict(message["result"])

    def do(self, script: str) -> Any:  # noqa: ANN401
        expression = f"(async () => {{ {HELPERS} {script} }})()"
        reply = self.send("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        self.assertNotIn("exceptionDetails", reply)
        return reply["result"].get("value")

    def test_a_language_model_behind_a_key(self) -> None:
        self.visit(self.serve("t5-hf-v10-bin", "--api-key", "sesame", "--name", "<b>tiny").url)
        self.do('await until(() => $("#lock")?.hidden === false);')
        self.do('$("#lock input").value = "sesame"; $("#lock button").click();')
        self.assertEqual(self.do(f'{SHOWN} return texts("h1, nav button")'), ["<b>tiny", "Complete", "Chat", "Embed"])

        prompt = "<img src=x> kirja"
        answer = json.loads(relume("run", model("t5-hf-v10-bin"), prompt, *TOKENIZER, "--max-tokens", 9, "--json"))[
            "text"
        ]
        self.do('$("[name=tokens]").value = 9;')
        for mode in ["Complete", "Chat"]:
            seen = self.do(f'tab("{mode}"); await ask("{prompt}"); await ask("{prompt}"); return texts("#output p")')
            self.assertEqual(seen, [prompt, answer] * 2)
        self.assertIn("9 out", self.do('return $("#status").textContent'))
        self.assertIn("the prompt is empty", self.do('await ask(""); return $("#error").textContent'))
        cosines = self.do('tab("Embed"); await ask("hei\\nkirja"); return texts("td")')
        self.assertEqual((cosines[0], cosines[3], cosines[1]), ("1.000", "1.000", cosines[2]))

    def test_a_policy(self) -> None:
        case, picture = "octo-15-wrist-goal-padded", self.scratch("frame.png")
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(picture)
        self.visit(self.serve(case, "--dataset", "short_arm", "--seed", 0).url)
        self.assertIn("Choose a picture", self.do(f'{SHOWN} await ask("hei"); return $("#error").textContent'))
        chooser = self.send("Runtime.evaluate", expression='document.querySelector("[name=camera-primary]")')
        self.send("DOM.setFileInputFiles", files=[str(picture)], objectId=chooser["result"]["objectId"])
        shown = self.do('await ask("hei"); return texts("td").map(Number)')
        flags = ["--image", picture.parent, "--instruction", "hei", "--dataset", "short_arm", "--json"]
        self.assert_close(shown, np.ravel(json.loads(relume("act", model(case), *TOKENIZER, *flags))["actions"]), 1e-3)

    def test_another_sites_page_can_call_only_if_allowed(self) -> None:
        other = self.serve("t5-encoder")
        closed, opened = self.serve("octo-mean-of-obs"), self.serve("octo-mean-of-obs", "--allow-origin", other.url)
        self.visit(f"{other.url}/healthz")
        attempts = """
            await until(() => location.pathname === "/healthz");
            const init = { method: "POST", headers: { "Content-Type": "application/json" }, body: "{}" };
            const fetched = await fetch(`http://${host}/reset`, init).then((reply) => reply.ok, () => false);
            await fetch(`http://${host}/reset`, { method: "POST", mode: "no-cors" });
            const socket = new WebSocket(`ws://${host}/`);
            const { type } = await new Promise((tell) => (socket.onmessage = socket.onerror = tell));
            return [fetched, type === "message"];
        """
        for server, is_allowed in [(closed, False), (opened, True)]:
            self.assertEqual(self.do(f'const host = "127.0.0.1:{server.port}"; {attempts}'), [is_allowed] * 2)
            self.assertEqual(server.metric('relume_requests_total{route="/reset",status="200"}'), 2 * is_allowed)
