"""Headless Chromium draws `inspect --html` without a network, and a script of ours then uses the page."""

import html
import json
import os
import re
import shutil
import subprocess
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from support import Case, model, relume

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1400,1000",
]
VISIT = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const rows = () => all("#tensors td.name").map((cell) => cell.textContent);
const click = (element) => element?.dispatchEvent(new MouseEvent("click", { bubbles: true }));
const seen = { drawn: document.body.dataset.drawn, rows: rows(), images: all("img").length };
seen.cells = all(".map .cell").length;
seen.histograms = all("#tensors .histogram").length;
seen.layers = all("#graph .node").length;
seen.badges = all(".badge").map((badge) => badge.textContent);
seen.cards = all("#storage h2").map((title) => title.textContent);
const search = document.querySelector("#tensors input");
search.value = "DECODER norm";
search.dispatchEvent(new Event("input"));
seen.searched = rows();
click(document.querySelector("#architecture .node.mlp"));
seen.picked = rows();
document.title = JSON.stringify(seen);
</script>"""


@unittest.skipUnless(CHROMIUM, "Chromium is not on PATH")
class Page(Case):
    def visit(self, source: Path) -> dict[str, Any]:
        page = self.scratch("page.html")
        relume("inspect", source, "--html", page)
        page.write_text(page.read_text().replace("</body>", f"{VISIT}</body>"))
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [str(CHROMIUM), *FLAGS, *as_root, f"--user-data-dir={self.scratch()}", "--dump-dom", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        seen: dict[str, Any] = json.loads(html.unescape(re.findall("<title>(.*?)</title>", dom)[0]))
        self.assertEqual(seen.get("drawn"), "all")
        return seen

    def test_a_training_run(self) -> None:
        seen = self.visit(model("t5-x-scanned"))
        self.assertEqual(seen["badges"], ["× 3", "× 2"])
        self.assertEqual(seen["cards"], ["Types", "Sharding", "Optimizer state"])
        self.assertEqual(seen["histograms"], len(seen["rows"]))
        self.assertGreater(seen["cells"], 20)
        self.assertEqual(len(seen["searched"]), 4)
        self.assertEqual(seen["picked"], [f"target/encoder/encoder/mlp/{own}/kernel" for own in ["wi_0", "wi_1", "wo"]])

    def test_every_other_family_has_its_diagram(self) -> None:
        for case in ["phi-lowbit-asym-int5", "llama-gguf-q8-0", "octo-15-wrist-goal-padded", "rwkv6-ncnn-kclamp-fp16"]:
            with self.subTest(case):
                seen = self.visit(model(case))
                self.assertTrue(seen["badges"] and 0 < len(seen["picked"]) < len(seen["rows"]))
                self.assertEqual(seen["layers"] > 0, "ncnn" in case)

    def test_names_stay_text(self) -> None:
        names, path = ["</script><img src=x onerror=alert(1)>", "<!--<script>", "__proto__"], self.scratch()
        save_file({name: np.ones(64, np.float32) for name in names}, path)
        seen = self.visit(path)
        self.assertEqual((sorted(seen["rows"]), seen["images"]), (sorted(names), 0))
