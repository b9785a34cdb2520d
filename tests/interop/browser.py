"""Steers headless Chromium through its DevTools protocol."""

import json
import os
import subprocess
import unittest
import urllib.request
from pathlib import Path
from typing import Any

from websockets.sync.client import connect

from serving import ServerCase
from with_chromium import CHROMIUM, FLAGS

HELPERS = """
const $ = (selector) => document.querySelector(selector);
const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
const until = async (holds) => { while (!holds()) await new Promise((wake) => setTimeout(wake, 10)); };
"""


@unittest.skipUnless(CHROMIUM, "Chromium is not on PATH")
class BrowserCase(ServerCase):
    helpers = ""
    """More functions for each script."""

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
        self.send("Page.enable")
        self.load("Page.navigate", url=url)

    def load(self, method: str, **params: object) -> None:
        self.tab.send(json.dumps({"id": 2, "method": method, "params": params}))
        while json.loads(self.tab.recv(timeout=120)).get("method") != "Page.loadEventFired":
            pass

    def send(self, method: str, **params: object) -> dict[str, Any]:
        self.tab.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self.tab.recv(timeout=120))).get("id") != 1:
            pass
        return dict(message["result"])

    def do(self, script: str) -> Any:  # noqa: ANN401
        expression = f"(async () => {{ {HELPERS} {self.helpers} {script} }})()"
        reply = self.send("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        self.assertNotIn("exceptionDetails", reply)
        return reply["result"].get("value")

    def click(self, selector: str, times: int = 1) -> None:
        """With the mouse, which stays where it is for a double click."""
        x, y = self.do(f"""
            const target = $({json.dumps(selector)});
            target.scrollIntoView({{ block: "center" }});
            const {{ x, y, width, height }} = target.getBoundingClientRect();
            return [x + width / 2, y + height / 2];
        """)
        for count in range(1, times + 1):
            for kind in "mousePressed", "mouseReleased":
                self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=count)

    def write(self, selector: str, text: str) -> None:
        """In place of what a box holds."""
        self.do(f"const target = $({json.dumps(selector)}); target.focus(); target.select();")
        self.send("Input.insertText", text=text)

    def press(self, key: str) -> None:
        text = {"Enter": "\r"}.get(key, key)
        self.send("Input.dispatchKeyEvent", type="keyDown", key=key, text=text, windowsVirtualKeyCode=ord(text))
        self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=ord(text))

    def choose_file(self, name: str, path: Path) -> None:
        chooser = self.send("Runtime.evaluate", expression=f'document.querySelector("[name={name}]")')
        self.send("DOM.setFileInputFiles", files=[str(path)], objectId=chooser["result"]["objectId"])
