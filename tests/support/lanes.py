"""Lets several pytest processes, each in a lab of its own, share one run's tests.

A lane takes the next file that no other has claimed, so the lanes end together however the
durations change. It writes the file's seconds into the claim, for scripts/run-tests.sh to list.
"""

import time
from pathlib import Path

import pytest

from tests.support import cpu

# Rough seconds of a test, which only put the long files first.
SECONDS_BY_FOLDER = {"aws": 30, "lab": 5, "local": 2, "slow": 4, "simulation": 5}


def pytest_addoption(parser):
    parser.addoption("--lane", type=int, help="this process's number, from 1")
    parser.addoption("--claims", type=Path, help="an empty folder that all lanes share")


def pytest_configure(config):
    if config.getoption("lane"):
        config.pluginmanager.register(Lane(config))


class Lane:
    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed or self._config.getoption("collectonly"):
            return None  # pytest's own loop reports these
        for claim, name, items in self._claimed(session.items):
            began, used = time.monotonic(), cpu.used_s()
            # What follows a test decides which fixtures are torn down: the session's stay.
            for item, following in zip(items, [*items[1:], session], strict=True):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                if session.shouldfail or session.shouldstop:
                    return True
            claim.write_text(
                f"{time.monotonic() - began:7.1f} {cpu.used_s() - used:7.1f}  {name}\n"
            )
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.getplugin("terminalreporter")
            terminal.write_line(f"FAILED in {report.when}: {report.nodeid}\n{report.longreprtext}")
            terminal.flush()

    def _claimed(self, items):
        files = {}
        for item in items:
            files.setdefault(item.path, []).append(item)
        # Lab tests keep the processor busy and the stand-in's mostly wait, so each kind has its
        # lanes until it runs out.
        preferred = "lab" if self._config.getoption("lane") % 2 == 0 else "aws"

        def urgency(path):
            return path.parent.name == preferred, sum(map(_seconds, files[path]))

        for path in sorted(files, key=urgency, reverse=True):
            name = str(path.relative_to(self._config.rootpath))
            claim = self._config.getoption("claims") / name.replace("/", ":")
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            yield claim, name, files[path]


def _seconds(item):
    if limit := item.get_closest_marker("timeout"):
        return limit.args[0] / 10
    return SECONDS_BY_FOLDER.get(item.path.parent.name, 0.1)
