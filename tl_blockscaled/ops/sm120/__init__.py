"""Which schedule and tile a block-scaled GEMM takes: a pure chooser, under what `autotune` has measured."""
