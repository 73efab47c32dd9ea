"""Lets several pytest processes, each in a lab of its own, share one run's tests.

A lane takes the next file that no other has claimed, so the lanes end together however the
durations change.
"""

from pathlib import Path

import pytest

# Rough seconds of a test by its fixture. They only put the long files first.
SECONDS = {"cloud": 45, "lab": 10, "project": 2}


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
        items = self._claimed(session.items)
        item = next(items, None)
        while item and not (session.shouldfail or session.shouldstop):
            following = next(items, None)  # it decides which fixtures are torn down
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            item = following
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.getplugin("terminalreporter")
            terminal.write_line(f"FAILED in {report.when}: {report.nodeid}\n{report.longreprtext}")
            terminal.flush()

    def _claimed(self, items):
        batches = {}
        for item in items:
            batches.setdefault(item.path, []).append(item)
        order = sorted(batches, key=lambda key: sum(map(_seconds, batches[key])))
        for path in reversed(order):
            name = str(path.relative_to(self._config.rootpath)).replace("/", ":")
            try:
                (self._config.getoption("claims") / name).touch(exist_ok=False)
            except FileExistsError:
                continue
            yield from batches[path]


def _seconds(item):
    return max(SECONDS.get(name, 0.1) for name in ["", *item.fixturenames])
