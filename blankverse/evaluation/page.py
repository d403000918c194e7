"""A self-contained HTML page with no scripts. All text passes through `_escape`."""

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
"""A pattern for the start of a page's file, which shows that it may be overwritten."""


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [_HEAD, f"<title>{_escape(title)}</title>", f"<h1>{_escape(title)}</h1>"]

    def add_heading(self, text: str, level: int = 2) -> None:
        self._parts.append(f"<h{level}>{_escape(text)}</h{level}>")

    def add_note(self, text: str) -> None:
        if text:
            self._parts.append(f'<p class="note">{_escape(text)}</p>')

    def add_table(self, table: Table) -> None:
        def render_row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{_escape(cell)}</{tag}>' for cell in cells)}</tr>"

        if table.title:
            self.add_heading(table.title, 3)
        rows = render_row(table.header, "th") + "\n".join(render_row(cells, "td") for cells in table.rows)
        self._parts.append(f'<div class="wide"><table>{rows}</table></div>')
        self.add_note(table.note)

    def add_chart(self, svg: bytes, description: str) -> None:
        uri = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        self._parts.append(f'<img alt="{_escape(description)}" src="{uri}">')

    def add_lines(self, lines: Iterable[tuple[str, Iterable[tuple[str, str]]]]) -> None:
        """Add named lines, each of which is a sequence of (CSS class, text) spans."""
        items = (
            (_escape(name), "".join(f'<span class="{_escape(kind)}">{_escape(text)}</span>' for kind, text in spans))
            for name, spans in lines
        )
        self._parts.append(f"<dl>{''.join(f'<dt>{name}</dt><dd>{line}</dd>' for name, line in items)}</dl>")

    def render(self) -> bytes:
        return "\n".join([*self._parts, "</html>\n"]).encode(errors="backslashreplace")


def _escape(text: str) -> str:
    return html.escape(escape_control_characters(text))
