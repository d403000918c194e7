"""Write docs/settings.md from the schema. `make docs` runs this, and a test checks that the page is current."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel

from blankverse.configs.presets import PRESETS
from blankverse.configs.schema import Config
from blankverse.objectives.registry import host_class_named, objectives

HEADING = """# Settings

Generated from the schema by `make docs`. [Configuration](configuration.md) says how to set them. The defaults
under `model` hold where the preset is silent.
"""


def spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def table(title: str, section: str, schema: type[BaseModel]) -> str:
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"] if schema.model_fields else []
    for name, field in schema.model_fields.items():
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
        lines.append(f"| `{section}.{name}` | `{spelt(field.default)}` | {meaning} |")
    return "".join(f"{line}\n" for line in lines)


def page() -> str:
    parts = [HEADING, *(table(name, name, type(field.default)) for name, field in Config.model_fields.items())]
    parts += [table(f"objective: {name}", "objective", host_class_named(name).settings_schema) for name in objectives()]
    presets = (
        f"| `{name}` | {', '.join(f'`{key}={spelt(value)}`' for key, value in settings.items())} |\n"
        for name, settings in PRESETS.items()
    )
    parts.append("## Presets\n\n| `model.preset` | Sets |\n|---|---|\n" + "".join(presets))
    return "\n".join(part for part in parts if part)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
