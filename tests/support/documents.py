"""The code blocks and the links of the project's Markdown."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("benchmarks/*/*.md")]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str

    @property
    def can_run(self):
        """One that cannot says why in its first line, such as `# Needs a GPU.`"""
        return not self.code.startswith("# Needs ")

    @property
    def file_name(self):
        """Of a program that a later block starts."""
        match = re.match(r"# (\w+\.py)\n", self.code)
        return match and match[1]

    def commands(self):
        """Each as its words, without the variables that it sets."""
        for line in self.code.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            while words and re.match(r"\w+=", words[0]):
                words.pop(0)
            if words:
                yield words


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks_of(page):
    for token in _tokens(page):
        if token.type == "fence":
            language, code = token.info, token.content
            if language == "console":  # the rest is output
                language, code = "sh", "\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE))
            yield Block(f"{page.name}:{token.map[0] + 1}", language, code)


def inline_of(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def links_of(page):
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in inline_of(page))
    return list(filter(None, targets))


def anchors_of(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    titles = (
        tokens[at + 1].content for at, each in enumerate(tokens) if each.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
