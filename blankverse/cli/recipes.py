"""`blankverse recipes`."""

from blankverse.cli.arguments import AsJson
from blankverse.cli.reporting import print_json
from blankverse.configs import loader


def recipes(as_json: AsJson = False) -> None:
    """List the built-in configs.

    Example: blankverse recipes
    """
    found = loader.recipes()
    if as_json:
        print_json([{"name": name, "description": description} for name, description in found.items()])
        return
    width = max(map(len, found))
    for name, description in found.items():
        print(f"{name:{width}}  {description}")
