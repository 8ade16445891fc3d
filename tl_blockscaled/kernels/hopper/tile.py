"""The shape of one block of the wgmma GEMM, and the resources that follow from it."""

from dataclasses import dataclass

from ...layouts.strips import RECORD_K, RECORD_WORDS, STRIP_ROWS

_SHARED_BYTES_PER_SM = 228 * 1024
_SHARED_BYTES_RESERVED = 2048
"""Per block: the driver's kilobyte, and one for the barriers and alignment."""
_REGISTERS_PER_SM = 64 * 1024


@dataclass(frozen=True)
class WgmmaTile:
    tokens: int = 128
    """The instruction's N: a multiple of 8 up to 256."""
    consumers: int = 2
    """Warpgroups that decode and multiply."""
    fragments: int = 2
    """Instructions of 64 channels side by side in each consumer."""
    records: int = 1
    """Records, of 64 elements of K each, in a stage."""
    batch: int = 2
    """k16 slices that are decoded together and then issued together."""
    split_k: int = 1
    blocks_per_sm: int = 1
    max_stages: int = 8
    prefetch_records: int = 0
    """Records of each strip asked into L2 before the previous kernel has ended."""

    def __post_init__(self) -> None:
        if 4 * self.records % (2 * self.batch):
            raise ValueError(
                f"a stage of {self.records} records is no even number of batches of {self.batch}"
            )
        if self.stages < 2:
            raise ValueError(f"{self} leaves shared memory for fewer than two stages")

    def __str__(self) -> str:
        split = f", K split {self.split_k} ways" if self.split_k > 1 else ""
        return f"{self.tokens} tokens x {self.channels} channels x {self.records * RECORD_K}{split}"

    @property
    def strips(self) -> int:
        return 4 * self.consumers * self.fragments

    @property
    def channels(self) -> int:
        return self.strips * STRIP_ROWS

    @property
    def consumer_threads(self) -> int:
        return 128 * self.consumers

    @property
    def threads(self) -> int:
        """The producer is one warp, but only a whole warpgroup can give up its registers."""
        return self.consumer_threads + 128

    @property
    def accumulators(self) -> int:
        return self.fragments * self.tokens // 2

    @property
    def producer_registers(self) -> int:
        return 40 if self.threads * self.blocks_per_sm <= 384 else 32

    @property
    def consumer_registers(self) -> int:
        at_launch = min(_REGISTERS_PER_SM // (self.threads * self.blocks_per_sm), 255) // 8 * 8
        pool = at_launch * (self.consumers + 1) - self.producer_registers
        return min(pool // self.consumers // 8 * 8, 248)

    @property
    def token_record_bytes(self) -> int:
        return self.tokens * RECORD_K * 2

    @property
    def stages(self) -> int:
        room = _SHARED_BYTES_PER_SM // self.blocks_per_sm - _SHARED_BYTES_RESERVED
        for stages in range(self.max_stages, 0, -1):
            weights = stages * self.records * self.strips * RECORD_WORDS * 4
            if weights + self._token_records(stages) * self.token_record_bytes <= room:
                return stages
        return 0

    @property
    def token_records(self) -> int:
        """Room for tokens in shared memory. Partial sums reuse it once the main loop has ended."""
        return self._token_records(self.stages)

    def _token_records(self, stages: int) -> int:
        partial_sums = self.tokens * self.channels * 4 if self.split_k > 1 else 0
        return max(stages * self.records, partial_sums // self.token_record_bytes)
