"""Headless Chromium uses the page of `inspect --html`, on a phone's screen."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from browser import BrowserCase
from support import model, relume


class Report(BrowserCase):
    def show(self, source: Path) -> None:
        page = self.scratch("page.html")
        relume("inspect", source, "--html", page)
        self.visit("about:blank")
        self.send("Emulation.setDeviceMetricsOverride", width=390, height=800, deviceScaleFactor=1, mobile=True)
        self.load("Page.navigate", url=page.as_uri())

    def test_a_narrow_screen_keeps_the_diagram_legible_and_the_names_in_view(self) -> None:
        self.show(model("t5-x-scanned"))
        width, scale, name = self.do("""
            const diagram = $("#architecture svg"), scroll = $("#tensors .scroll");
            scroll.scrollLeft = scroll.scrollWidth;
            const { left, right } = $("td.name").getBoundingClientRect();
            return [document.documentElement.scrollWidth, diagram.getScreenCTM().a, [left, right]];
        """)
        self.assertEqual(width, 390)
        self.assertGreater(scale, 0.9)
        self.assertTrue(name[0] >= 0 and name[0] + 150 < name[1] < 390, name)

    def test_it_says_what_the_terminal_does(self) -> None:
        for case, words in {
            "octo-15-wrist-goal-padded": ["camera wrist", "short_arm"],
            "t5-mt5": ["spiece.model", "on ids"],
            "rwkv6-ncnn-kclamp-fp16": ["lifted", "logits 1 × 133"],
        }.items():
            self.show(model(case))
            said = self.do('return $("#about").textContent')
            for word in words:
                self.assertIn(word, said)

    def test_search_takes_a_printed_shape_and_steps_through_its_matches(self) -> None:
        path = self.scratch()
        shapes = {"a": (8, 64), "b": (8, 640), "c": (8, 64), "d": (18, 64)}
        save_file({name: np.ones(shape, np.float32) for name, shape in shapes.items()}, path)
        self.show(path)
        self.write("#tensors input", "[8, 64]")
        self.assertEqual(self.do('return texts("td.name")'), ["a", "c"])
        self.press("Enter")
        self.assertEqual(self.do('return texts(".chosen .name, #tensors .place")'), ["2 of 2", "c"])

    def test_rwkvs_treemap_zooms(self) -> None:
        self.show(model("rwkv6-ncnn-kclamp-fp16"))
        before = self.do('return texts(".map .cell").length')
        self.click(".map .group")
        self.assertLess(self.do('return texts(".map .cell").length'), before)

    def test_a_tensor_of_nans_has_no_minimum(self) -> None:
        path = self.scratch()
        save_file({"lost": np.full(64, np.nan, np.float32), "sound": np.full(64, 3, np.float32)}, path)
        self.show(path)
        rows = self.do('return [texts("#tensors th"), texts("#tensors tbody tr:first-child td")]')
        self.assertEqual(dict(zip(*rows, strict=True))["Min"], "")
