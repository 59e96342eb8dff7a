"""Measures what the self-check's tolerance must lie between: sound drift, and that of planted faults.

    python -m benchmarks.vllm_drift

One vLLM stores a real model's state for a real text. Another, with other threads, instructions and passes,
checks each of its steps as it is, and then one step under each fault.
"""

import argparse
import os
import tempfile
from pathlib import Path

import transformers

import kvgraft
from benchmarks import workload
from tests.support import engines

TOKENS = 1281


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workload.MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    prompt = transformers.AutoTokenizer.from_pretrained(arguments.model)(workload.document()).input_ids[
        :TOKENS
    ]
    for dtype in arguments.dtypes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["KVGRAFT_HOME"] = str(Path(folder, "home"))
            with kvgraft.connect() as registry:
                registry.namespaces.set_conversations(True)
            options = {
                "dtype": dtype,
                "kv-cache-memory-bytes": 1 << 28,
                "max-model-len": 2048,
                "enforce-eager": True,
            }
            job = {"model": arguments.model, "options": options, "served": prompt}
            job["connector"] = engines.default_transfer_config(conversations=True, deadline=60)
            engines.drive("vllm", job | {"do": "store served"})
            job["options"] = options | {"max-num-batched-tokens": 100, "max-num-seqs": 4}
            # Without AVX2, oneDNN takes minutes for each step in 16 bits.
            machine = engines.ANOTHER_MACHINE | ({} if dtype == "float32" else {"ONEDNN_MAX_CPU_ISA": "AVX2"})
            found = engines.drive("vllm", job | {"do": "measure drift"}, **machine)
        sound = found.pop("none")
        faults = ", ".join(f"{name} {min(drifts):.2f}" for name, drifts in found.items())
        print(
            f"{dtype}: sound state drifts by at most {max(sound):.2g} in {len(sound)} steps; {faults}",
            flush=True,
        )


if __name__ == "__main__":
    main()
