"""llama-server's own slot files, on the same model and document. They are neither hashed nor signed."""

import json
import os
import subprocess
from statistics import median

import gguf
import transformers
import urllib3

from benchmarks import workload
from benchmarks.report import ratio, row
from kvgraft_worker.bench import interleave, timed
from tests.support.servers import ROOT, free_port, wait_until


def _write_gguf(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    bpe = json.loads(transformers.AutoTokenizer.from_pretrained(workload.MODEL).backend_tokenizer.to_str())[
        "model"
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([" ".join(merge) for merge in bpe["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels, not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(folder, rounds):
    model, document, question = workload.load()
    _write_gguf(model, folder / "model.gguf")
    port, http = free_port(), urllib3.PoolManager(timeout=600, retries=False)
    flags = f"--host 127.0.0.1 --port {port} -c 8192 -np 1 --cache-ram 0 --slot-save-path {folder}".split()
    flags += ["--threads", str(os.cpu_count())]  # As many as torch uses.
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [ROOT / ".peers/llama/bin/llama-server", "-m", folder / "model.gguf", *flags],
            stdout=log,
            stderr=log,
        )

    def post(path, **body):
        reply = http.request("POST", f"http://127.0.0.1:{port}{path}", json=body)
        if reply.status != 200:
            raise RuntimeError(reply.data)
        return reply.json()

    def answer(asked, computed):
        if post("/completion", prompt=document + asked, n_predict=1)["timings"]["prompt_n"] != computed:
            raise AssertionError("llama-server did not compute what was planned")

    def fresh():
        post("/slots/0?action=erase")
        seconds = timed(lambda: answer(question[::-1], len(document + question)))
        post("/slots/0?action=save", filename="slot")
        return seconds

    def restore():
        # The slot ends in another question, so this one is computed whole.
        post("/slots/0?action=erase")
        return timed(
            lambda: (post("/slots/0?action=restore", filename="slot"), answer(question, len(question)))
        )

    try:
        wait_until(lambda: http.request("GET", f"http://127.0.0.1:{port}/health").status == 200)
        seconds = interleave({"fresh": fresh, "restore": lambda: median(restore() for _ in range(3))}, rounds)
    finally:
        server.kill()
        server.wait()
    return [
        ratio(
            "llama-server, first token: its fresh ÷ its slot restore", seconds["fresh"], seconds["restore"]
        ),
        row(
            "llama-server's slot file, with its default float16 cache",
            [(folder / "slot").stat().st_size / 1e6],
            "MB",
        ),
    ]
