from pathlib import Path

import pytest

TEXT = "Café rules\n\n  1. Be naïve, but on time.\n  2. Nobody may sell copies.\n" * 6


@pytest.fixture
def document():
    Path("doc.txt").write_text(TEXT)
    return "doc.txt"


@pytest.fixture
def with_model(model_folder):
    return ["--model", model_folder, "--step", "64", "--device", "cpu"]
