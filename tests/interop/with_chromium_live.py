"""Headless Chromium uses the server's page."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from browser import BrowserCase
from proxy import proxy_to
from serving import TOKENIZER
from support import model, relume

T5 = "t5-hf-v10-bin"
SHOWN = 'await until(() => !$("main").hidden);'


class Page(BrowserCase):
    helpers = """
    const tab = (name) => [...$("#tabs").children].find((button) => button.textContent === name).click();
    const box = $("#ask textarea"), ended = () => until(() => $("#stop").hidden);
    const ask = async (text) => {
        box.value = text; $("#send").click(); await ended(); return $("#error").textContent;
    };
    """

    def unlock(self, key: str) -> None:
        self.do('await until(() => !$("#lock").hidden);')
        self.write("#lock input", key)
        self.click("#lock button", times=2)

    def picture(self, seed: int) -> Path:
        path = self.scratch("frame.png")
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)).save(path)
        return path

    def test_conversations_outlive_tab_clicks_and_a_reload(self) -> None:
        self.visit(self.serve(T5, "--name", "<b>tiny").url)
        self.assertEqual(self.do(f'{SHOWN} return texts("h1, nav button")'), ["<b>tiny", "Complete", "Chat", "Embed"])
        prompt = "<img src=x> kirja"
        answer = json.loads(relume("run", model(T5), prompt, *TOKENIZER, "--max-tokens", 9, "--json"))["text"]
        self.do('$("[name=tokens]").value = 9;')
        for mode in ["Complete", "Chat"]:
            self.do(f'tab("{mode}"); await ask("{prompt}"); await ask("{prompt}");')
        self.assertIn("9 out", self.do('return $("#status").textContent'))
        cosines = self.do('tab("Embed"); await ask("hei\\nkirja"); return texts("td")')
        self.assertEqual((cosines[0], cosines[3], cosines[1]), ("1.000", "1.000", cosines[2]))
        for _ in range(2):
            for mode in ["Complete", "Chat"]:
                self.assertEqual(self.do(f'{SHOWN} tab("{mode}"); return texts("#output p")'), [prompt, answer] * 2)
                self.assertIn("Cut at 9 tokens", self.do('return texts(".mark")[1]'))
            self.assertEqual(self.do('return [box.value, $("[name=tokens]").value]'), ["hei\nkirja", "9"])
            self.load("Page.reload")
        self.do(f'{SHOWN} $("#clear").click();')
        self.load("Page.reload")
        self.assertEqual(self.do(f'{SHOWN} return texts("#output p")'), [])

    def test_the_key_may_be_wrong_in_any_script_and_changed(self) -> None:
        first, second = (self.serve(T5, "--api-key", key) for key in ["ключ🔑", "other"])
        proxy = self.enterContext(proxy_to(first))
        self.visit(proxy.url)
        self.unlock("鍵")
        self.do('await until(() => $("#lock .error").textContent === "The API key is wrong.");')
        self.unlock(" ключ🔑 ")
        self.assertEqual(self.do(f'{SHOWN} $("[name=tokens]").value = 2; return ask("hei")'), "")
        proxy.server = second
        self.assertEqual(self.do('await ask("kirja"); return box.value'), "kirja")
        self.unlock("other")
        self.assertEqual(self.do('await until(() => $("#lock").hidden); return ask(box.value)'), "")
        self.assertEqual(self.do('return texts("nav button, .user")'), ["Complete", "Chat", "Embed", "hei", "kirja"])

    def test_each_failure_gets_a_sentence_and_loses_no_text(self) -> None:
        proxy = self.enterContext(proxy_to(self.serve(T5)))
        proxy.fault = "down"
        self.visit(proxy.url)
        self.assertIn(
            "cannot be reached", self.do('await until(() => !$("#trouble").hidden); return texts("#trouble p")[0]')
        )
        proxy.fault = None
        self.click("#trouble button")
        self.do(SHOWN)
        for proxy.fault, said in [("down", "cannot be reached"), ("502", "answered 502"), ("login", "login page")]:
            self.assertIn(said, self.do('return ask("hei")'))
            self.assertEqual(self.do('return [box.value, texts("#output p")]'), ["hei", []])
        for proxy.fault in "closed", "cut":
            self.assertIn("The connection broke", self.do('return ask("hei")'))
            self.assertEqual(self.do('return texts("#output > *").slice(-2)'), ["line\n", "Broken off"])

    def test_only_its_button_stops_an_answer_and_one_can_read_and_type_meanwhile(self) -> None:
        proxy = self.enterContext(proxy_to(self.serve(T5)))
        self.visit(proxy.url)
        self.do(SHOWN)
        proxy.fault = "endless"
        self.write("#ask textarea", "hei")
        self.click("#send", times=2)
        for key in [" ", "a", "Enter"]:
            self.press(key)
        grown = 'const from = $("#output").scrollHeight; await until(() => $("#output").scrollHeight > from + 200);'
        self.assertGreater(self.do(f'tab("Chat"); tab("Complete"); {grown} return $("#output").scrollTop'), 0)
        self.assertEqual(self.do(f'$("#output").scrollTop = 7; {grown} return $("#output").scrollTop'), 7)
        self.click("#stop", times=2)
        seen = self.do('await ended(); return [box.value, ...texts(".user, .mark, #error")]')
        self.assertEqual(seen, [" a", "hei", "Stopped", ""])

    def test_a_policy(self) -> None:
        case, frame, goal = "octo-15-wrist-goal-padded", self.picture(0), self.picture(1)
        self.visit(self.serve(case, "--dataset", "short_arm", "--seed", 0).url)
        self.assertIn("Choose a picture", self.do(f'{SHOWN} return ask("hei")'))
        self.choose_file("camera-primary", frame)

        def check(text: str, *task: object) -> None:
            flags = ["--image", frame.parent, *task, "--dataset", "short_arm", "--json"]
            wanted = np.ravel(json.loads(relume("act", model(case), *TOKENIZER, *flags))["actions"])
            self.assert_close(self.do(f'await ask("{text}"); return texts("td").map(Number)'), wanted, 1e-3)

        for _ in range(2):
            self.assertIn("too long", self.do('await ask("kirja ".repeat(50)); return $(".mark").textContent'))
        check("hei", "--instruction", "hei")
        self.assertEqual(self.do('return $(".mark").textContent'), "")
        self.assertIn("needs a task", self.do('return ask("")'))
        self.assertEqual(self.do('return texts("td")'), [])
        self.choose_file("goal-primary", goal)
        check("", "--goal-image", goal)

    def test_a_state_is_never_made_up(self) -> None:
        self.visit(self.serve("octo-10-proprio-l1-goal").url)
        self.do(SHOWN)
        self.choose_file("camera-primary", self.picture(0))
        for state, said in [
            ("", "The state needs 14 numbers, and has 0."),
            ("1," * 13, "Entry 14 of the state is empty."),
            ("1, x", "Entry 2 of the state is not a number."),
            (str([0.5] * 14), ""),
        ]:
            self.assertEqual(self.do(f'$("[name=state]").value = "{state}"; return ask("hei")'), said)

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
