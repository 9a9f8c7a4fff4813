"""Read the manual's pages and their code blocks."""

import re

from files import ROOT

PAGES = [*sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")), "rewards/README.md"]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(text):
    """(language, code) for each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def opening_blocks(page):
    """Those above the page's first section."""
    return blocks(text_of(page).partition("\n## ")[0])


def command_lines(script):
    return [line.strip() for line in script.replace("\\\n", " ").splitlines() if line.strip()]
