"""Prints the tile that `linear` chooses on SM120 for each shape, and the share of SMs that it keeps busy.

maint/run python -m maint.sm120_table
"""

from tl_blockscaled import NVFP4
from tl_blockscaled.backends.backend import Backend
from tl_blockscaled.backends.choose import choose
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.backends.tuning import size_class
from tl_blockscaled.cli._cases import SHAPES
from tl_blockscaled.runtime import Target
from tl_blockscaled.specs.gemm import GemmSpec

SM_COUNTS = (48, 170, 188)
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def table() -> str:
    return "\n".join(map(_table, SM_COUNTS))


def _table(sm_count: int) -> str:
    backends = [backend_for(GemmSpec(n, k, NVFP4, NVFP4), Target("sm_120a", sm_count)) for n, k in SHAPES]
    every_m = {size_class(m) for m in range(1, TOKENS[-1] + 1)}
    rows = [[f"M, on {sm_count} SMs", *(f"{n} x {k}" for n, k in SHAPES)], ["---"] * (1 + len(SHAPES))]
    rows += [[str(m), *(_cell(backend, m) for backend in backends)] for m in TOKENS]
    least = (min(_busy(backend, m) for m in every_m) for backend in backends)
    rows.append(["Least at any M", *(f"{share:.0%}" for share in least)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(backend: Backend, m: int) -> str:
    config = choose(backend, m)
    split = " split" * backend.expected_work(config, m).schedule.is_stream_k
    return f"{config.geometry}{split}, {_busy(backend, m):.0%}"


def _busy(backend: Backend, m: int) -> float:
    return backend.expected_work(choose(backend, m), m).busy


if __name__ == "__main__":
    print(table(), end="")
