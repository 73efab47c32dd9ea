"""The manual's code blocks."""

import re
import shlex
import subprocess
from pathlib import Path

from tests.support.helpers import FAB, ROOT

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
print(f"val_loss={parser.parse_args().lr}")
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(line):
    program, *words = shlex.split(line, comments=True)
    done = subprocess.run(
        [Path(FAB).with_name(program), *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout
