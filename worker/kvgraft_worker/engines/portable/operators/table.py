"""The table of the torch functions that portable arithmetic computes itself."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Operator = Callable[..., Any]
"""Takes the kernels, and then the arguments of the torch function that it stands in for."""
_Operator = TypeVar("_Operator", bound=Operator)

OPERATORS: dict[object, Operator] = {}
_OWNERS = (torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special)


def torch_functions(names: str) -> Iterator[Any]:
    """Yield each function and method that torch has under any of these names."""
    for name in names.split():
        for owner in _OWNERS:
            found = getattr(owner, name, None)
            if callable(found):
                yield found
            elif hasattr(found, "__get__"):
                yield found.__get__  # type: ignore[union-attr]


def stands_in_for(names: str) -> Callable[[_Operator], _Operator]:
    """Make a function the operator for torch's functions of these names."""

    def register(operator: _Operator) -> _Operator:
        OPERATORS.update(dict.fromkeys(torch_functions(names), operator))
        return operator

    return register


def wraps_each(names: str) -> Callable[[Callable[[Any], Operator]], None]:
    """Register, for each torch function of these names, the operator that a factory makes of it."""

    def register(factory: Callable[[Any], Operator]) -> None:
        OPERATORS.update({function: factory(function) for function in torch_functions(names)})

    return register
