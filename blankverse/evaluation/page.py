"""A page of HTML that needs no other file and runs nothing. Every text passes through `_text` on its way in."""

import base64
import html
import re
from collections.abc import Iterable, Sequence

from blankverse.display import Table, escape_control_characters

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d0d7de; }
h3 { font-size: 1rem; margin: 1.4rem 0 .4rem; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eaeef2; }
th, .note { color: #57606a; font-size: .9rem; }
.note { margin: .4rem 0; }
img { width: 34rem; max-width: 100%; margin-top: .8rem; vertical-align: top; }
dl { display: grid; grid-template-columns: 5rem 1fr; gap: .3rem; margin: .4rem 0; }
dt { color: #57606a; }
dd { margin: 0; font: 13px/1.6 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
dd span { unicode-bidi: isolate; }
.marked { background: #fff1a8; }
.special { color: #0969da; }
.boundary { color: #bf3989; font-weight: bold; }
.padding { color: #6e7781; }
</style>
"""


SIGNATURE = re.escape(_HEAD.partition("<style>")[0])
"""The start of a page's file."""


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [_HEAD, f"<title>{_text(title)}</title>", f"<h1>{_text(title)}</h1>"]

    def heading(self, text: str, level: int = 2) -> None:
        self._parts.append(f"<h{level}>{_text(text)}</h{level}>")

    def note(self, text: str) -> None:
        self._parts += [f'<p class="note">{_text(text)}</p>'] * bool(text)

    def table(self, table: Table) -> None:
        def row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

        if table.title:
            self.heading(table.title, 3)
        rows = row(table.header, "th") + "\n".join(row(cells, "td") for cells in table.rows)
        self._parts.append(f'<div class="wide"><table>{rows}</table></div>')
        self.note(table.note)

    def chart(self, svg: bytes, description: str) -> None:
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        self._parts.append(f'<img alt="{_text(description)}" src="{source}">')

    def lines(self, lines: Iterable[tuple[str, Iterable[tuple[str, str]]]]) -> None:
        """Each has a name, and runs of text with their kinds."""
        spelt = (
            (_text(name), "".join(f'<span class="{_text(kind)}">{_text(text)}</span>' for kind, text in runs))
            for name, runs in lines
        )
        self._parts.append(f"<dl>{''.join(f'<dt>{name}</dt><dd>{line}</dd>' for name, line in spelt)}</dl>")

    def html(self) -> bytes:
        return "\n".join([*self._parts, "</html>\n"]).encode(errors="backslashreplace")


def _text(text: str) -> str:
    return html.escape(escape_control_characters(text))
