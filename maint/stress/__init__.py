"""Stresses the public ops on a GPU, against the CPU: random cases, repeats, streams, threads and size.

maint/run python -m maint.stress
maint/run python -m maint.stress --emulate sm_90a --cases 24 --repeats 2    # a rehearsal, with no GPU

Outputs start as 0xFF bytes, between guard bytes. N, K and the formats come from a short list of families,
which keeps the kernels few. M, the values, strides, offsets, routes and pages are random.
"""
