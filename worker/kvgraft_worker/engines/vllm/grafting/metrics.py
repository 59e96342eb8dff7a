"""The connector's counts, on their way to vLLM's log and its /metrics."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvgraft_worker.engines.vllm.grafting.metric_names import BY_REASON, PLAIN, PREFIX


class ConnectorStats(KVConnectorStats):
    """`data` has counts by name, or by `name:reason`."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return dict(self.data)

    def is_empty(self) -> bool:
        return not self.data


class ConnectorMetrics(KVConnectorPromMetrics):
    """The connector's Prometheus counters. `_series` has one for each of vLLM's engines and each count."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._series: dict[tuple[int, str], Any] = {}
        for name, about in PLAIN.items():
            self._add(name, about, {name: []}, [])
        for name, (about, reasons) in BY_REASON.items():
            self._add(name, about, {f"{name}:{reason}": [reason] for reason in reasons}, ["reason"])

    def _add(self, name: str, about: str, series: Mapping[str, list[str]], labels: list[str]) -> None:
        counter = self._counter_cls(
            name=PREFIX + name, documentation=about, labelnames=[*self._labelnames, *labels]
        )
        for engine, values in self.per_engine_labelvalues.items():
            self._series |= {(engine, key): counter.labels(*values, *more) for key, more in series.items()}

    def observe(self, transfer_stats_data: Mapping[str, int], engine_idx: int = 0) -> None:
        for key, count in transfer_stats_data.items():
            self._series[engine_idx, key].inc(count)
