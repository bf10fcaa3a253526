"""A pytest plugin that appends to a file what becomes of each check, as it happens."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--events", type=Path, required=True, help="the JSON Lines file to write")


def pytest_configure(config):
    config.pluginmanager.register(Events(config.getoption("events")))


class Events:
    def __init__(self, path):
        self.path, self.reports = path, []

    def write(self, name, outcome, **more):
        with self.path.open("a") as file:
            print(json.dumps({"name": name, "outcome": outcome, **more}), file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(report.nodeid, "failed", note="not collected", detail=report.longreprtext)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        collected = list(items)
        result = yield
        for item in collected:
            if item in items:
                self.write(item.nodeid, "not run")
            else:
                gpus = item.get_closest_marker("gpus")
                note = f"needs {gpus.args[0]} GPUs" if gpus else "deselected"
                self.write(item.nodeid, "left out", note=note)
        return result

    def pytest_runtest_logstart(self, nodeid):
        self.reports = []
        self.write(nodeid, "running")

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        seconds = sum(report.duration for report in self.reports)
        if not (failed := [report for report in self.reports if not report.passed]):
            return self.write(nodeid, "passed", seconds=seconds)
        printed = [f"--- {title} ---\n{text[-6000:]}" for title, text in self.reports[-1].sections]
        detail = "\n".join([*(report.longreprtext for report in failed), *printed])
        return self.write(nodeid, "failed", seconds=seconds, detail=detail)
