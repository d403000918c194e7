"""Run a guide as its reader would: in an empty folder, with blankverse installed in a clean environment."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
_TIME_LIMIT = 3600


def code_blocks(page, section=None):
    """Return the language and code of each block in a page of the manual, or in one of its sections."""
    text = (ROOT / "docs" / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].partition("\n## ")[0]
    return _BLOCK.findall(text)


def read_example(page, file_name):
    """Return the code block whose first line names `file_name`."""
    (code,) = (code for _, code in code_blocks(page) if code.startswith(f"# {file_name}\n"))
    return code


def _clean_environ():
    return {name: value for name, value in os.environ.items() if name not in ("JAX_NUM_CPU_DEVICES", "PYTHONPATH")}


def install(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    command = [folder / "bin/pip", "install", "--quiet", *requirements]
    subprocess.run(command, check=True, cwd=folder, env=_clean_environ())
    assert (folder / "bin/blankverse").exists()
    return folder


def follow(blocks, folder, environment, wrapper=(), **variables):
    """Write each file to the path in its first line, then run the shell blocks and return their output."""
    commands = []
    for language, code in blocks:
        if language == "sh":
            commands.append(code)
        else:
            path = folder / code.partition("\n")[0].removeprefix("# ")
            path.parent.mkdir(exist_ok=True)
            path.write_text(code)
    env = _clean_environ() | {
        "PATH": f"{environment}/bin:{os.environ['PATH']}",
        "BLANKVERSE_CACHE": f"{folder}/cache",
        **variables,
    }
    log = folder / "printed.txt"
    with log.open("w") as printed:
        # `timeout` signals the whole group, so that a loop that waits for a failed job leaves nothing behind.
        command = [*wrapper, "timeout", str(_TIME_LIMIT), "bash", "-euxo", "pipefail", "-c", "".join(commands)]
        status = subprocess.run(command, cwd=folder, env=env, stdout=printed, stderr=subprocess.STDOUT).returncode
    assert status == 0, log.read_text()[-4000:]
    return log.read_text()
