"""Write docs/settings.md from the schema. `make docs` runs this, and a test checks that the page is current."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from blankverse.baselines.settings import BASELINES
from blankverse.configs.model import all_presets
from blankverse.configs.schema import Config
from blankverse.objectives.registry import get_host_class, objectives
from blankverse.plugins import TASKS

HEADING = """# Settings

Generated from the schema by `make docs`. [Configuration](configuration.md) says how to set them. The defaults
under `model` apply to the keys that the [preset](#presets) does not set.
"""


def format_value(value: object) -> str:
    if isinstance(value, tuple) and any(isinstance(one, BaseModel) for one in value):
        return f"{len(value)} entries"
    return value if isinstance(value, str) else json.dumps(value)


def format_table(title: str, section: str, fields: dict[str, FieldInfo], lead: str = "") -> str:
    if not fields:
        return ""
    lines = [f"## {title}", ""]
    if lead:
        lines += [lead, ""]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
        lines.append(f"| `{section}.{name}` | `{format_value(field.default)}` | {meaning} |")
    return "".join(f"{line}\n" for line in lines)


def format_objective_tables() -> list[str]:
    """Return a table for each settings schema, without the keys that it inherits from an earlier one."""
    names: dict[type[BaseModel], list[str]] = {}
    for name in objectives() | TASKS:
        names.setdefault(get_host_class(name).settings_schema, []).append(name)
    for name, schema in BASELINES.items():
        alike = (one for one in names if one.model_fields.keys() == schema.model_fields.keys())
        names.setdefault(next(alike, schema), []).append(name)
    tables = []
    for index, (schema, objective_names) in enumerate(names.items()):
        fields, lead = schema.model_fields, ""
        if base := next((one for one in list(names)[:index] if one.model_fields and issubclass(schema, one)), None):
            inherited = {name: field.description for name, field in base.model_fields.items()}
            fields = {name: field for name, field in fields.items() if field.description != inherited.get(name)}
            lead = f"The settings of `{names[base][0]}`, and:"
        tables.append(format_table(f"objective: {', '.join(objective_names)}", "objective", fields, lead))
    return tables


def format_page() -> str:
    sections = dict(Config.model_fields)
    phases = f"## phases\n\n{sections.pop('phases').description}\n"
    groups = (format_table(name, name, field.default.all_fields()) for name, field in sections.items())
    parts = [HEADING, *groups, phases, *format_objective_tables()]
    presets = (
        f"| `{name}` | {', '.join(f'`{key}={format_value(value)}`' for key, value in settings.items())} |\n"
        for name, settings in all_presets().items()
    )
    parts.append("## Presets\n\n| `model.preset` | Sets |\n|---|---|\n" + "".join(presets))
    return "\n".join(part for part in parts if part)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(format_page(), "utf-8")
