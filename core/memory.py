"""How the ranks on one device split its memory."""

from dataclasses import dataclass

from crossfeed.core.errors import SetupError

_GIB = 2**30
_SMALLEST_USEFUL_POOL = 256  # tokens


@dataclass(frozen=True)
class DeviceBudget:
    name: str
    free_at_start: int
    memory_fraction: float
    weight_bytes: tuple[int, ...]  # of each rank on the device

    @property
    def allowed(self) -> int:
        return int(self.free_at_start * self.memory_fraction)

    def check_weights_fit(self) -> None:
        if sum(self.weight_bytes) >= self.allowed:
            raise self._too_little(f"the weights need {_gib(sum(self.weight_bytes))}")

    def pages_per_rank(
        self, free_when_loaded: int, page_bytes: int, page_size: int, context: int | None
    ) -> int:
        """What loading and warming up have left, in equal shares. A share must hold the whole `context`."""
        used = max(self.free_at_start - free_when_loaded, sum(self.weight_bytes))
        pages = (self.allowed - used) // len(self.weight_bytes) // page_bytes - 1  # one is scratch
        if pages * page_size < (context or _SMALLEST_USEFUL_POOL):
            tokens = (
                f"limits.max_context ({context} tokens)" if context else f"{_SMALLEST_USEFUL_POOL} tokens"
            )
            raise self._too_little(
                f"weights and working memory take {_gib(used)}, which leaves each rank "
                f"a KV cache of {max(pages, 0) * page_size} tokens, less than {tokens}"
            )
        return pages

    def _too_little(self, need: str) -> SetupError:
        return SetupError(
            f"too little memory on {self.name}: {need}; its {len(self.weight_bytes)} rank(s) may use "
            f"{_gib(self.allowed)}, which is limits.memory_fraction ({self.memory_fraction}) "
            f"of the {_gib(self.free_at_start)} that was free"
        )


def _gib(byte_count: int) -> str:
    return f"{byte_count / _GIB:.2f} GiB" if byte_count >= _GIB else f"{byte_count / 2**20:.1f} MiB"
