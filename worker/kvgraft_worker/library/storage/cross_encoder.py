"""Models that read two texts together: one judges entailment, and one ranks pages. They run on the CPU."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from kvgraft.base import files
from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft_worker.base import hub

_MOST_TOKENS = 512


class CrossEncoder:
    """A sequence classifier for transformers, loaded by its hub name or its folder."""

    def __init__(self, name: str) -> None:
        if not (find_spec("torch") and find_spec("transformers")):
            raise KvgraftError(f"{name} needs torch and transformers: install kvgraft with [torch]")
        import transformers

        self.name = name
        source = str(files.expanded(name)) if name.startswith("~") else name
        with hub.as_storage_error(f"model {name}"):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
            self._model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
                source, dtype="float32"
            )

    def _logits(self, given: Any) -> Any:
        import torch

        with torch.inference_mode():
            return self._model(**given).logits[0]

    def entails(self, premise: str, hypothesis: str) -> float:
        """Return the probability that a hypothesis follows from a premise.

        It is zero for texts that the model cannot read to the end, or would read as its own markers.
        """
        labels = {name.lower(): place for place, name in self._model.config.id2label.items()}
        if "entailment" not in labels:
            raise InvalidInput(f"{self.name} is no model of entailment: its labels are {', '.join(labels)}")
        given = self._tokenizer(premise, hypothesis, return_tensors="pt", verbose=False)
        ids = given["input_ids"][0].tolist()
        has_markers = any(marker in premise + hypothesis for marker in self._tokenizer.all_special_tokens)
        if len(ids) > _MOST_TOKENS or has_markers or self._tokenizer.unk_token_id in ids:
            return 0
        return float(self._logits(given).softmax(-1)[labels["entailment"]])

    def relevance(self, question: str, texts: Sequence[str]) -> list[float]:
        """Score each text's relevance to a question. A long text gets the score of its best window."""
        scores = []
        for text in texts:
            options = {"truncation": "only_second", "max_length": _MOST_TOKENS, "stride": 64}
            windows = self._tokenizer(question[:300], text, return_overflowing_tokens=True, **options)
            names = self._tokenizer.model_input_names
            rows = (
                {name: [windows[name][row]] for name in names} for row in range(len(windows["input_ids"]))
            )
            scores.append(
                max(float(self._logits(self._tokenizer.pad(row, return_tensors="pt"))[-1]) for row in rows)
            )
        return scores
