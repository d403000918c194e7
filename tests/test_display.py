import contextlib
import io
import logging
import sys

import pytest

from blankverse import display


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def narrow_color_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")


def test_a_table_is_aligned_markdown():
    table = display.Table("Title", ["Arm", ""], [["日本語", "1"], ["b", ""]], "Note")
    assert table.as_text() == "Title\n\n| Arm    |   |\n|--------|---|\n| 日本語 | 1 |\n| b      |   |\n\nNote"


@pytest.mark.parametrize("cell", ["[/bold] [red]x[/red] :smile:", "word " * 100 + "end", "a\x1b[2J\nb", "one\u2028two"])
def test_a_cell_is_never_interpreted_wrapped_or_truncated(cell, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    header, _, row = display.Table("", [cell], [[cell]]).as_text().split("\n")
    assert header == row == f"| {display.escape_control_characters(cell)} |".replace("\u2028", " ")


def test_a_description_is_not_markup(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with contextlib.closing(display.ProgressBar(3, completed=1, is_persistent=True)) as bar:
        bar.advance()
        bar.update(description="[/red] text")
    assert "2/3" in terminal.getvalue()
    assert "[/red] text" in terminal.getvalue()


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
@pytest.mark.parametrize("wrap", [list, iter, lambda items: (item for item in items)])
def test_a_bar_is_drawn_only_on_a_terminal(stream, wrap, monkeypatch):
    monkeypatch.setattr(sys, "stderr", output := stream())
    assert list(display.track(wrap([1, 2]))) == [1, 2]
    assert bool(output.getvalue()) == output.isatty()


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_long_read_is_logged_where_it_has_no_bar(stream, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", output := stream())
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LOG_LINES", 0)
    with caplog.at_level(logging.INFO), contextlib.closing(display.ByteProgress("Reading", 2000)) as progress:
        assert list(progress.track("ab", lambda: 500)) == ["a", "b"]
    assert "Reading, 2.0 kB" in caplog.text
    assert ("25%" in caplog.text) != output.isatty()
    assert ("0.5/2.0 kB" in output.getvalue()) == output.isatty()
