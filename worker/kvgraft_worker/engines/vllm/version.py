"""Which vLLM kvgraft works with. It relies on vLLM's internals, which change with every release."""

import re

from kvgraft.errors import UnsupportedModel

OLDEST = (0, 32)
NEWEST = (0, 36)


def require_supported() -> None:
    series()


def series() -> tuple[int, int]:
    """Return the installed vLLM's major and minor version, or refuse one that kvgraft does not know."""
    import vllm

    # A build that cannot tell its own version calls itself "dev".
    numbers = re.match(r"(\d+)\.(\d+)", vllm.__version__)
    installed = (int(numbers[1]), int(numbers[2])) if numbers else None
    if installed is None or not OLDEST <= installed <= NEWEST:
        raise UnsupportedModel(
            f"kvgraft works with vLLM {_dotted(OLDEST)} to {_dotted(NEWEST)}, and this is "
            f"{vllm.__version__}: in a clone of kvgraft, run pip install '.[vllm]'"
        )
    return installed


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))
