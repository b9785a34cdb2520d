"""Runs the manual's quick commands, and holds them to the output that it shows.

A `console` block is run, and a `pycon` block goes through doctest; each page has a folder of its own. Notes are left
out, and `…` stands for any text. What is slow, or needs the reader's files, is in `shell-session` or `sh` blocks.
"""

import doctest
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from cases import ROOT

BLOCK = re.compile(r"^```(console|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PAGES = [page for page in ALL_PAGES if BLOCK.search(page.read_text())]


def run(command: str, servers: ExitStack) -> str:
    """One that ends with `&` is a server, which stays until the page ends."""
    words = ["bash", "-c", f"exec {command.removesuffix('&')}" if command.endswith("&") else command]
    process = servers.enter_context(
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    )
    servers.callback(process.terminate)
    assert process.stdout
    lines = []
    for line in process.stdout:
        lines += [] if line.startswith("note: ") else [line.rstrip()]
        if command.endswith("&") and " at http://" in line:
            break
    said = "\n".join(lines).strip()
    if "the hub cannot be reached" in said or "offline mode is on" in said:
        pytest.skip(said)
    assert command.endswith("&") or process.wait() == 0, f"{command}\n{said}"
    return said


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_output_is_as_shown(page: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    names: dict[str, object] = {}
    with ExitStack() as servers:
        for kind, block in BLOCK.findall(page.read_text()):
            if kind == "pycon":
                run("relume pull google/flan-t5-small", servers)
                test = doctest.DocTestParser().get_doctest(block, names, page.name, None, 0)
                assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False).failed
                names = test.globs
                continue
            for command, shown in COMMAND.findall(block):
                said, pattern = run(command, servers), ".*".join(map(re.escape, shown.strip().split("…")))
                assert re.fullmatch(pattern, said, re.DOTALL), f"$ {command}\n{said}"


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page: Path) -> None:
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link
