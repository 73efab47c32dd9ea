"""A script whose flags a sweep can get wrong."""

import subprocess
import sys

import pytest
from msgspec.structs import replace

from agent.files import tail_of
from clustertool.api.advice import advise
from clustertool.config.cluster_file import read_cluster
from clustertool.config.sweep_file import read_sweep
from clustertool.model.sweeps import AttemptEnd
from clustertool.results.trial_result import TrialResult

PARSER = """
import argparse
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("-s", "--sizes", nargs="+", type=int)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--cuda", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--learning-rate")
parser.add_argument("--depth")
print(vars(parser.parse_args()))
"""


@pytest.fixture
def advised(project):
    """Runs the command as bash would, unless the log's end is given."""

    def run(command="python t.py", parameters=None, tail=None, tty=False, **cluster):
        config = read_sweep({"command": command, "parameters": parameters or {}, "tty": tty})
        [setting] = config.space.combinations()
        status = 1
        if tail is None:
            line = f'python() {{ {sys.executable} "$@"; }}; '
            line += config.plan.command_line(setting, {})
            with open("log", "w") as log:
                status = subprocess.call(
                    ["bash", "-c", line], stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            tail = tail_of("log")
        if not status:
            return tail
        file = project.write("cluster.yaml", {"name": "c", "provider": "local", **cluster})
        trial = replace(TrialResult.blank(), setting=setting, log_tail=tail)
        [advice] = advise(read_cluster(file), config.plan, [(trial, AttemptEnd(exit=status))])
        return f"{advice.fix} [{advice.then.value}]"

    return run
