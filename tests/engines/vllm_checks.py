"""What the CPU build cannot run, checked in vLLM's environment with its own cache specs and views."""

import inspect
import os
from types import SimpleNamespace as Plain
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import AttentionConfig, KernelConfig, KVTransferConfig
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.request import Request

from kvgraft.errors import KvgraftError, UnsupportedModel
from kvgraft_worker.engines.torch import runtime
from kvgraft_worker.engines.torch.device import open_device
from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.vllm import gpu_kernels, groups, options, pages, settings
from kvgraft_worker.engines.vllm.grafting import drift, requests

BLOCKS, CPU = 6, torch.device("cpu")
MLA = dict(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
HEADS = dict(block_size=16, num_kv_heads=8, head_size=128, dtype=torch.bfloat16)
FP8 = dict(dtype=torch.uint8, kv_quant_mode=kv.KVQuantMode.FP8_PER_TENSOR)


def allocated(specs, layout, kernel_block):
    """One group, with two layers for each spec, in random memory."""
    tensors, caches, raws = [], {}, []
    for number, spec in enumerate(specs):
        names = [f"layer{number}.{n}" for n in range(2)]
        layer_stride, block_stride, *_ = kv.compute_layout_strides(spec, BLOCKS, 2, layout)
        tensors.append(kv.KVCacheTensor(2 * BLOCKS * spec.page_size_bytes, names, layer_stride, block_stride))
        raws.append(torch.randint(-128, 128, (tensors[-1].size,), dtype=torch.int8))
        views = kv.create_kv_cache_views(raws[-1], spec, BLOCKS, layout, tensors[-1], kernel_block)
        caches |= dict(zip(names, views, strict=True))
    by_layer = {name: spec for tensor, spec in zip(tensors, specs, strict=True) for name in tensor.layers}
    merged = kv.UniformTypeKVCacheSpecs(specs[0].block_size, by_layer) if len(specs) > 1 else specs[0]
    return caches, kv.KVCacheConfig(BLOCKS, tensors, [kv.KVCacheGroupSpec(list(caches), merged)])


def bits(cache):
    return cache.contiguous().view(torch.uint8).view(BLOCKS, -1)


def round_trip(*specs, layouts=tuple(kv.KVCacheLayout), kernel_block=None):
    writer = DeviceWriter({CPU: open_device(CPU)}, budget=0)
    for layout in layouts:
        (theirs, config), (ours, _) = (allocated(specs, layout, kernel_block) for _ in range(2))
        [source], [target] = pages.of_groups(theirs, config), pages.of_groups(ours, config)
        before = {name: bits(cache).clone() for name, cache in ours.items()}
        blocks = [3] if source.group.mode == "snapshot" else [3, 1]
        content = source.read(blocks, writer)
        assert len(content) == source.part(0, "blocks").size(len(blocks) * specs[0].block_size)
        target.region([2, 5][: len(blocks)], 0).split(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        for name, cache in ours.items():
            before[name][[2, 5][: len(blocks)]] = bits(theirs[name])[blocks]
            assert bits(cache).equal(before[name]), (layout, name)


def check_every_layout_of_attention():
    round_trip(kv.FullAttentionSpec(**HEADS))
    round_trip(kv.SlidingWindowSpec(**HEADS | FP8, sliding_window=1024))
    round_trip(
        kv.FullAttentionSpec(**HEADS | {"block_size": 64}), layouts=[kv.KVCacheLayout.LBNHC], kernel_block=16
    )


def check_latent_attention_with_and_without_an_index():
    round_trip(kv.MLAAttentionSpec(**MLA))
    packed = kv.MLAAttentionSpec(**MLA | FP8, cache_dtype_str="fp8_ds_mla", state_content_bytes=656)
    round_trip(packed, kv.MLAAttentionSpec(**MLA | {"head_size": 132, "dtype": torch.uint8}))


def check_padded_pages():
    layouts = [kv.KVCacheLayout.LBNHC, kv.KVCacheLayout.LBHNC]
    round_trip(kv.FullAttentionSpec(**HEADS, page_size_padded=1 << 17), layouts=layouts)
    state = dict(shapes=((3, 256), (4, 16, 16)), dtypes=(torch.bfloat16, torch.float32))
    round_trip(kv.MambaSpec(block_size=4096, **state, page_size_padded=1 << 13), layouts=layouts)


def check_drift_is_by_head_in_every_layout():
    for kind in (HEADS, HEADS | FP8):
        for layout in kv.KVCacheLayout:
            spec = kv.FullAttentionSpec(**kind)
            caches, config = allocated([spec], layout, None)
            [group] = pages.of_groups(caches, config)
            for cache in caches.values():
                as_floats = cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache
                state = torch.randn(cache.shape[1:])
                swapped = state[[1, 0, *range(2, 8)]]
                for block, content in enumerate(
                    (state, state * (1 + 0.02 * torch.randn_like(state)), swapped), 1
                ):
                    as_floats[block] = content.to(as_floats.dtype)
            ours, near, wrong = (group.copy_of([block]) for block in (1, 2, 3))
            found = [drift.between(group, ours, other, spec, "fp8").amount for other in (ours, near, wrong)]
            assert found[0] == 0 and 0 < found[1] < 0.02 and found[2] > 0.6, (layout, found)


def check_other_caches_are_refused_by_name():
    scales_apart = dict(
        dtype=torch.int8, kv_quant_mode=kv.KVQuantMode.INT8_PER_TOKEN_HEAD, page_size_padded=1 << 17
    )
    for words, spec in {
        "SlidingWindowMLASpec": kv.SlidingWindowMLASpec(**MLA, sliding_window=128),
        "CrossAttentionSpec": kv.CrossAttentionSpec(**HEADS),
        "compressed": kv.MLAAttentionSpec(**MLA, tokens_per_state=4),
        "not causal": kv.FullAttentionSpec(**HEADS, non_causal=True),
        "INT8_PER_TOKEN_HEAD": kv.FullAttentionSpec(**HEADS | scales_apart),
    }.items():
        try:
            said = groups.of(kv.KVCacheConfig(BLOCKS, [], [kv.KVCacheGroupSpec(["layer"], spec)]))
        except UnsupportedModel as error:
            said = error
        assert isinstance(said, UnsupportedModel) and words in str(said), said


def gpu_server(autotune=True):
    method = type("Fp8MoEMethod", (), {"experts_cls": type("DeepGemmExperts", (), {})})()
    layers = {"attention": Plain(), "experts": Plain(routed_experts=Plain(quant_method=method))}
    return Plain(
        device_config=Plain(device_type="cuda"),
        model_config=Plain(enforce_eager=True),
        cache_config=Plain(enable_prefix_caching=False),
        parallel_config=Plain(data_parallel_size=1, tensor_parallel_size=1),
        speculative_config=None,
        kernel_config=KernelConfig(enable_flashinfer_autotune=autotune),
        attention_config=AttentionConfig(sparse_mla_force_mqa=True),
        additional_config={"gdn_prefill_backend": "triton"},
        compilation_config=Plain(custom_ops=["all"], static_forward_context=layers),
        scheduler_config=Plain(
            max_num_batched_tokens=8192,
            max_num_seqs=256,
            enable_chunked_prefill=True,
            long_prefill_token_threshold=0,
        ),
    )


def check_a_gpus_fingerprint():
    for attribute in gpu_kernels._ALL_REDUCES:
        assert f"self.{attribute}:" in inspect.getsource(CudaCommunicator.__init__), attribute
    assert "self.routed_experts.quant_method" in inspect.getsource(MoERunner)
    communicator = Plain(ca_comm=Plain(disabled=True), fi_ar_comm=Plain(disabled=False), pynccl_comm=Plain())
    variables = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip", "NCCL_ALGO": "Ring"}
    with mock.patch.dict(os.environ, variables):
        found = gpu_kernels.fields(gpu_server(), torch.device("cuda:0"), communicator)
        assert not gpu_kernels.fields(gpu_server(), CPU, communicator)
    chosen = gpu_server()
    chosen.kernel_config = KernelConfig(ir_op_priority={"rms_norm": "oink,native"})
    assert gpu_kernels.fields(chosen, torch.device("cuda:0"), None)["ir_op_priority.rms_norm"] == "oink"
    assert "ir_op_priority.rms_norm" not in found
    assert runtime.kernel_libraries()["library.triton"] and "env.VLLM_DEEP_GEMM_WARMUP" not in found
    assert (
        found.items()
        >= {
            "sparse_mla_force_mqa": "True",
            "gdn_prefill_backend": "triton",
            "flashinfer_autotune": True,
            "moe_kernels": "Fp8MoEMethod:DeepGemmExperts",
            "all_reduce": "nccl",
            "env.VLLM_USE_DEEP_GEMM": "0",
            "env.NCCL_ALGO": "Ring",
        }.items()
    )


def check_batch_invariance_needs_no_pinned_schedule_on_cuda():
    pinning = ["--max-num-batched-tokens 256", "--max-num-seqs 1"]
    assert settings.inexact(gpu_server(), 256) == [*pinning, "--no-enable-flashinfer-autotune"]
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        server = gpu_server(autotune=False)
        assert settings.inexact(server, 256) == []
        server.device_config.device_type = "cpu"
        assert settings.inexact(server, 256) == pinning


def check_requests_whose_state_is_not_that_of_their_tokens_pass_by():
    def reason(tokens=(1, 2), sampling=None, **more):
        return requests.bypass(
            Request("id", tokens and list(tokens), SamplingParams(**sampling or {}), None, **more)
        )

    assert reason() is None
    assert reason(lora_request=LoRARequest("a", 1, "folder")) == "lora"
    assert reason(cache_salt="salt") is None
    assert reason(mm_features=[object()]) == "multimodal"
    assert reason(None, prompt_embeds=torch.zeros(2, 4)) == "prompt_embeds"
    assert reason(sampling={"prompt_logprobs": 1}) == "skip_prefix_cache"


def _refusal(action, *arguments):
    try:
        action(*arguments)
    except KvgraftError as error:
        return str(error)
    return None


def check_a_place_in_a_multi_connector():
    def refusal(count, **more):
        ours = {"kv_connector": "KvgraftConnector", "kv_load_failure_policy": "recompute"}
        inner = {"connectors": [ours] * count}
        whole = KVTransferConfig(
            kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=inner, **more
        )
        return _refusal(options.require_a_usable_place, whole)

    assert refusal(1, kv_load_failure_policy="recompute") is None
    assert "on the MultiConnector itself" in refusal(1)
    assert "a server can run one" in refusal(2, kv_load_failure_policy="recompute")


if __name__ == "__main__":
    print(len([check() for name, check in list(globals().items()) if name.startswith("check_")]), "passed")
