"""The releases of llama-cpp-python that kvgraft supports, and how they differ.

Each release carries its own llama.cpp, which may lay out its state or its structures in another way. So a
release is listed only once its source has been checked against this module.
"""

from dataclasses import dataclass

from kvgraft.errors import UnsupportedModel

# 0.3.37 is in its project's changelog, but there is no source archive of it to check.
_PATCHES = {f"0.3.{patch}": patch for patch in (*range(16, 37), 38)}
_SUPPORTED = "0.3.16 to 0.3.36 and 0.3.38"

_ARITHMETIC_VARIABLES = {
    "GGML_CPU_DISABLE_FUSION": 23,
    "GGML_CPU_TILED_MM": 36,
    "GGML_CPU_TILED_MM_FORCE": 36,
    "LLAMA_KV_ROWS_DISABLE": 38,
}
"""The environment variables that choose llama.cpp's kernels, and the first patch release that reads each."""


@dataclass(frozen=True, slots=True)
class Release:
    """The release 0.3.`patch` of llama-cpp-python."""

    patch: int

    @property
    def has_flash_attention_type(self) -> bool:
        """Whether a context's parameters have the enum `flash_attn_type`, and not the flag `flash_attn`."""
        return self.patch >= 17

    @property
    def defragments(self) -> bool:
        """Whether llama.cpp can move cells to close the gaps between them."""
        return self.patch < 17

    @property
    def reports_hybrids(self) -> bool:
        """Whether there is `llama_model_is_hybrid`."""
        return self.patch >= 17

    @property
    def gpu_kinds(self) -> tuple[int, ...]:
        """The values of `ggml_backend_dev_type` that mean a GPU. Integrated ones may have their own."""
        return (1, 2) if self.patch >= 17 else (1,)

    @property
    def reads_empty_recurrent_state(self) -> bool:
        """Whether llama.cpp reads a recurrent state that lists no sequence. If not, it crashes on one."""
        return self.patch >= 17

    @property
    def multimodal_cell_words(self) -> int:
        """How many more words describe a stored cell under multimodal RoPE: x and y, and maybe the token."""
        if self.patch >= 36:
            return 3
        return 2 if self.patch >= 17 else 0

    @property
    def has_state_preamble(self) -> bool:
        """Whether a sequence's state starts with a magic number and the sequence that it came from."""
        return self.patch >= 23

    @property
    def omits_cells_outside_window(self) -> bool:
        """Whether a sequence's state lacks the sliding-window cells that its last token cannot see."""
        return self.patch >= 26

    @property
    def can_route_at_random(self) -> bool:
        """Whether llama.cpp reads `LLAMA_MOE_RANDOM_ROUTING`."""
        return self.patch >= 38

    @property
    def arithmetic_variables(self) -> list[str]:
        """The environment variables that can change this release's bits."""
        return [name for name, first_patch in _ARITHMETIC_VARIABLES.items() if self.patch >= first_patch]


def supported(version: str) -> Release:
    """Return the release of this version, or refuse it."""
    if version not in _PATCHES:
        raise UnsupportedModel(
            f"kvgraft works with llama-cpp-python {_SUPPORTED}, and this is {version}: "
            "in a clone of kvgraft, run pip install '.[llamacpp]'"
        )
    return Release(_PATCHES[version])
