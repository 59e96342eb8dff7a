"""How long the tests take, as last recorded by `make durations`. It is a pytest plugin.

The longest files start first, so that no core is left waiting for one at the end of a run.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

RECORD = Path(__file__).parents[1] / "durations.json"
LEAST_RECORDED_SECONDS = 1


def file_of(test):
    return test.partition("::")[0]


def function_of(test):
    return test.partition("[")[0]


class Recorder:
    """Adds up the seconds of each file, and of each test function with all its cases and fixtures."""

    def __init__(self):
        self.files = Counter()
        self.functions = Counter()

    def pytest_runtest_logreport(self, report):
        self.files[file_of(report.nodeid)] += report.duration
        self.functions[function_of(report.nodeid)] += report.duration

    def pytest_sessionfinish(self):
        record = {
            name: {
                key: round(seconds)
                for key, seconds in counted.most_common()
                if seconds >= LEAST_RECORDED_SECONDS
            }
            for name, counted in (("files", self.files), ("functions", self.functions))
        }
        RECORD.write_text(json.dumps(record, indent=1) + "\n")


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help=f"rewrite tests/{RECORD.name}")


def pytest_configure(config):
    if config.getoption("--record-durations") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    seconds = json.loads(RECORD.read_text())["files"]
    items.sort(key=lambda item: (-seconds.get(file_of(item.nodeid), 0), file_of(item.nodeid)))
