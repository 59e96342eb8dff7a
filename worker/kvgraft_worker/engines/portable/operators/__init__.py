"""torch's functions in portable arithmetic. One that is neither ours nor exact everywhere is refused."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable
from kvgraft_worker.engines.portable.operators import casts, elementwise, products, reductions, writes  # noqa: F401
from kvgraft_worker.engines.portable.operators.exact import EXACT
from kvgraft_worker.engines.portable.operators.table import OPERATORS

_NO_OPTIONS: Mapping[str, Any] = {}


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    return str(function.__self__.__name__ if name == "__get__" else name)


class PortableMode(TorchFunctionMode):
    """Takes over torch's functions on this thread, for the length of a `with` block."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or _NO_OPTIONS
        if function in EXACT:
            return function(*args, **options)
        operator = OPERATORS.get(function)
        if operator is None:
            raise NotPortable(_name_of(function))
        try:
            return operator(self.kernels, *args, **options)
        except TypeError:
            try:
                inspect.signature(operator).bind(self.kernels, *args, **options)
            except TypeError as unknown:
                raise NotPortable(f"{_name_of(function)} with these arguments ({unknown})") from None
            raise
