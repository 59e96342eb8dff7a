"""How long the tests take, as last recorded by `make durations`. It is a pytest plugin.

The longest files start first, so that no core is left waiting for one at the end of a run.
The cases that would make a test take long are marked `slow`, so that `make test` stays quick.
"""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest

RECORD = Path(__file__).parents[1] / "durations.json"
LEAST_RECORDED_SECONDS = 1
QUICK_SECONDS = 3
"""The time that `make test` gives to one test function, with all its cases."""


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


def grouped(items, name_of):
    groups = defaultdict(list)
    for item in items:
        groups[name_of(item.nodeid)].append(item)
    return groups


def mark_slow_cases(items, function_seconds):
    """Mark each function's cases after its first `QUICK_SECONDS`, but never a file's quickest case."""
    recorded = [item for item in items if not item.get_closest_marker("long")]
    case_seconds = {}
    for function, cases in grouped(recorded, function_of).items():
        case_seconds |= dict.fromkeys(cases, function_seconds.get(function, 0) / len(cases))

    unmarked = [item for item in recorded if not item.get_closest_marker("slow")]
    quickest = {min(cases, key=case_seconds.get) for cases in grouped(unmarked, file_of).values()}
    for cases in grouped(unmarked, function_of).values():
        for count, case in enumerate(cases, start=1):
            if count * case_seconds[case] > QUICK_SECONDS and case not in quickest:
                case.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    record = json.loads(RECORD.read_text())
    mark_slow_cases(items, record["functions"])
    yield  # Here pytest applies `-m`, and groups the tests that share a fixture.
    seconds = record["files"]
    items.sort(key=lambda item: (-seconds.get(file_of(item.nodeid), 0), file_of(item.nodeid)))
