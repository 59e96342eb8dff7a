"""The fingerprints of served state, which servers on different hardware share."""

import re
from collections.abc import Mapping

from kvgraft.base.digest import Digest
from kvgraft.formats.fingerprint import Fingerprint, Value

_OF_THE_MACHINE = re.compile(
    r"(rank\d+\.)?(cpu_vendor|cpu_instructions|threads|gpu|gpu_capability|gpu_multiprocessors"
    r"|torch|cuda|cublas|cudnn|library\..*|env\.(MKL_CBWR|MKL_ENABLE_INSTRUCTIONS|(ONE)?DNNL?_MAX_CPU_ISA))"
)


def shared(exact: Mapping[str, Value], cpu_packing: str | None) -> Fingerprint:
    """Leave out the hardware, the threads and the libraries' versions. No exact fingerprint has `state`.

    On a CPU, some instruction sets have an order of their own within a block, which `cpu_packing` names.
    """
    fields = {name: value for name, value in exact.items() if not _OF_THE_MACHINE.fullmatch(name)}
    return Fingerprint(fields | {"state": "served"} | ({"cpu_packing": cpu_packing} if cpu_packing else {}))


def of_rank(served: Fingerprint, rank: int, adapter: Digest | None) -> Digest:
    """Return the digest from which the step keys of one rank's conversations start."""
    return Fingerprint({**served, "rank": rank, **({"adapters": str(adapter)} if adapter else {})}).digest


def hardware(exact: Mapping[str, Value]) -> str:
    """Name a machine for people."""
    if "gpu" in exact:
        return str(exact["gpu"])
    return f"{exact.get('cpu_instructions')}, {exact.get('threads')} threads"
