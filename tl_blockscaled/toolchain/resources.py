"""What a compiled kernel takes of the GPU, as either vendor's compiler reports it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of an SM. For a function that launches several, the most that any takes."""

    registers: int
    """Per thread. Where warps trade registers, the most that any is given."""
    spill_bytes: int
    """Stored to local memory for want of registers, per thread. On AMD, all of its scratch memory."""
    shared_bytes: int
    """Static and dynamic, per block."""
