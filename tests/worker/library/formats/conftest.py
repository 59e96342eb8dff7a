from pathlib import Path

import pytest

from kvgraft_worker.base.limited_process import LimitedProcess
from kvgraft_worker.library.pages import documents


@pytest.fixture(scope="module")
def helper():
    with LimitedProcess() as process:
        yield process


@pytest.fixture
def read(helper):
    def text_and_gaps(path, encoding=None):
        found = documents.read(Path(path).absolute(), encoding, helper)
        return "\n\n".join(section.text for section in found.sections), "; ".join(found.gaps)

    return text_and_gaps
