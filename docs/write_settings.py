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
under `model` hold where the preset is silent.
"""


def spelt(value: object) -> str:
    if isinstance(value, tuple) and any(isinstance(one, BaseModel) for one in value):
        return f"{len(value)} of them"
    return value if isinstance(value, str) else json.dumps(value)


def table(title: str, section: str, fields: dict[str, FieldInfo], lead: str = "") -> str:
    lines = [f"## {title}", "", *[lead, ""] * bool(lead), "| Key | Default | Meaning |", "|---|---|---|"] * bool(fields)
    for name, field in fields.items():
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
        lines.append(f"| `{section}.{name}` | `{spelt(field.default)}` | {meaning} |")
    return "".join(f"{line}\n" for line in lines)


def objective_tables() -> list[str]:
    """One for each schema, without what it shares with an earlier objective's."""
    names: dict[type[BaseModel], list[str]] = {}
    for name in objectives() | TASKS:
        names.setdefault(get_host_class(name).settings_schema, []).append(name)
    for name, schema in BASELINES.items():
        alike = (one for one in names if one.model_fields.keys() == schema.model_fields.keys())
        names.setdefault(next(alike, schema), []).append(name)
    tables = []
    for at, (schema, own) in enumerate(names.items()):
        fields, lead = schema.model_fields, ""
        if base := next((one for one in list(names)[:at] if one.model_fields and issubclass(schema, one)), None):
            inherited = {name: field.description for name, field in base.model_fields.items()}
            fields = {name: field for name, field in fields.items() if field.description != inherited.get(name)}
            lead = f"Those of `{names[base][0]}`, and:"
        tables.append(table(f"objective: {', '.join(own)}", "objective", fields, lead))
    return tables


def page() -> str:
    groups = (table(name, name, field.default.all_fields()) for name, field in Config.model_fields.items())
    parts = [HEADING, *groups, *objective_tables()]
    presets = (
        f"| `{name}` | {', '.join(f'`{key}={spelt(value)}`' for key, value in settings.items())} |\n"
        for name, settings in all_presets().items()
    )
    parts.append("## Presets\n\n| `model.preset` | Sets |\n|---|---|\n" + "".join(presets))
    return "\n".join(part for part in parts if part)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
