"""The manual names only commands, flags, settings and pages that exist."""

import re
import shlex

import pytest
import typer

from blankverse.baselines.settings import BASELINES
from blankverse.cli import app
from blankverse.configs.data import SourceConfig
from blankverse.configs.downstream import DownstreamConfig
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.configs.validation import flatten
from blankverse.objectives.registry import get_host_class, objectives
from blankverse.plugins import TASKS
from tests.guides.support import ROOT

PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
]
FILE_ENDINGS = ".md", ".arpa", ".json", ".tsv", ".txt", ".conll"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_page
def test_each_command_has_its_flags(page):
    for line in re.findall(r"(?:^|`|\. )blankverse ([a-z][^`\n]*)", page.read_text().replace("\\\n", ""), re.M):
        command, words = typer.main.get_command(app), shlex.split(line.replace("$'", "'"), comments=True)
        if words[0] not in command.commands and not re.search(r"^blankverse " + words[0], page.read_text(), re.M):
            continue  # A sentence that begins with the name.
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        assert {word.strip("[]") for word in words if word.lstrip("[").startswith("--")} <= flags, line


@each_page
def test_each_setting_exists(page):
    schemas = [*BASELINES.values(), *(get_host_class(name).settings_schema for name in objectives() | TASKS)]
    known = {*flatten(Config().model_dump()), *(f"objective.{key}" for one in schemas for key in one.model_fields)}
    known |= {"data.sources", "data.stages", "data.validation", "launch.env", "launch.node_selector"}
    known |= {f"downstream.{key}" for key in DownstreamConfig.model_fields}
    known |= {f"model.{key}" for key in ModelConfig.all_fields()}
    # A phase's key is checked as the setting that it overrides.
    text = re.sub(r"phases\.\d+(\.steps|\.tokens|\.)?", "", page.read_text())
    named = set(re.findall(rf"(?<![\w/.-])((?:{'|'.join(Config.model_fields)})\.[a-z_\d]+)(?![\w*])", text))
    assert {name for name in named if not name.endswith(FILE_ENDINGS)} <= known
    assert set(re.findall(r"data\.sources\.\w+\.(\w+)", text)) <= SourceConfig.model_fields.keys()


@each_page
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor
