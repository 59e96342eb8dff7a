"""vLLM's CPU worker, with what the CPU build lacks for data and expert parallelism."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu_worker import CPUWorker


def _from_each_rank(communicator, value):
    found = [None] * communicator.world_size
    torch.distributed.all_gather_object(found, value, group=communicator.cpu_group)
    return found


def _all_gatherv(self, tensors, dim=0, sizes=None):
    return [torch.cat(shares, dim) for shares in zip(*_from_each_rank(self, tensors), strict=True)]


def _reduce_scatterv(self, tensor, dim=0, sizes=None):
    return sum(_from_each_rank(self, tensor)).split(sizes, dim)[self.rank_in_group]


def _with_only_local_experts(apply):
    def local(self, *, topk_weights, topk_ids, expert_map, **more):
        places = expert_map[topk_ids].to(topk_ids.dtype)
        apply(
            self, topk_weights=topk_weights * (places >= 0), topk_ids=places.clamp(0), expert_map=None, **more
        )

    return local


class Worker(CPUWorker):
    def init_device(self):
        CpuCommunicator.all_gatherv = _all_gatherv
        CpuCommunicator.reduce_scatterv = _reduce_scatterv
        CPUUnquantizedExperts.apply = _with_only_local_experts(CPUUnquantizedExperts.apply)
        super().init_device()
