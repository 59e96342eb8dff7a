"""The tracer's entry point: it rewrites each program, runs it and reports its trace."""

import ast
import sys
from types import ModuleType
from typing import Any

from .arithmetic import MOST_EXACT_OPERATIONS, ExactFloat, as_written, define_arithmetic
from .callees import PROGRAM_MODULE
from .recorder import StepRecorder
from .rewriter import RECORDER_NAME, ProgramRewriter


def _run(program: str, arguments: list[Any]) -> dict[str, Any]:
    rewriter = ProgramRewriter()
    tree = ast.fix_missing_locations(rewriter.visit(ast.parse(program)))
    trace = StepRecorder()
    ExactFloat.operations_left = MOST_EXACT_OPERATIONS
    module = ModuleType(PROGRAM_MODULE)
    sys.modules[PROGRAM_MODULE] = module
    names = vars(module)
    names[RECORDER_NAME] = trace
    exec(compile(tree, "solution.py", "exec"), names)
    given = as_written(arguments)
    for argument in given:
        for item in argument if isinstance(argument, list) else [argument]:
            if isinstance(item, int | float):
                trace.watch(item)
    result = trace.note(0, names["solve"](*given))
    # In a list or a text, an exact float is written as any other float is.
    is_written_as_float = trace.has_exact_floats and not isinstance(result, int | float)
    return {
        "result": result,
        "exact": str(result.value) if isinstance(result, ExactFloat) else None,
        "outcomes": [[step, f"{rewriter.steps[step]} {outcome}"] for step, outcome in trace.outcomes],
        "is_rounded": trace.has_large and (trace.has_inexact or is_written_as_float),
        "has_rounded_half": trace.has_rounded_half,
        "unfollowed": [rewriter.steps[step] for step in trace.unfollowed],
    }


def solve(runs: list[tuple[str, list[Any]]]) -> list[dict[str, Any] | str]:
    """Run each program afresh on its arguments. A run that fails gives its cause."""
    define_arithmetic()
    reports: list[dict[str, Any] | str] = []
    for program, arguments in runs:
        try:
            reports.append(_run(program, arguments))
        except (MemoryError, ModuleNotFoundError):
            raise  # These may be this machine's fault.
        except SystemExit as error:
            reports.append(str(error))
        except Exception as error:
            reports.append(f"{type(error).__name__}: {error!s:.300}")
    return reports
