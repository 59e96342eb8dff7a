"""What runs inside the sandbox. It is passed as text, so it imports nothing of kvgraft.

Every run pays for this file's imports, so it does without `pathlib` and `typing`.
"""

import json
import os
import resource
import sys
from types import ModuleType


def _plain(value: object) -> object:
    """Convert numpy's values to Python's, and fractions and the like to their printed form."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def main() -> None:
    job = json.load(sys.stdin)
    for name, most in job["limits"].items():
        limit = getattr(resource, name)
        hard = resource.getrlimit(limit)[1]
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        if sys.platform == "linux" or name != "RLIMIT_AS":
            resource.setrlimit(limit, (most, most))
    if job["folder"]:
        import shutil

        shutil.copytree(job["folder"], ".", dirs_exist_ok=True, symlinks=True)
    for name, content in job["files"].items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)  # noqa: PTH103, PTH120
        with open(name, "w", encoding="utf-8") as file:  # noqa: PTH123
            file.write(content)
    if job["command"]:
        os.execv("/bin/sh", ["sh", "-c", job["command"]])
    # What the program prints must not pass for its result.
    with os.fdopen(os.dup(1), "w") as result:
        os.dup2(2, 1)
        sys.set_int_max_str_digits(0)
        names = vars(sys.modules.setdefault("solution", ModuleType("solution")))
        exec(compile(job["files"]["solution.py"], "solution.py", "exec"), names)
        if not callable(names.get("solve")):
            sys.exit("the program defines no function named solve")
        json.dump(names["solve"](*job["arguments"]), result, default=_plain, allow_nan=False)


if __name__ == "__main__":
    main()
