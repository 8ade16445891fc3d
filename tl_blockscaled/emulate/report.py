"""What a run on the CPU saw besides faults."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SharedLoads:
    """The loads of one line of source from one buffer in shared memory, over all warps and blocks."""

    line: int
    instruction: str
    """ "ldmatrix" or "ld.shared"."""
    buffer: str
    requests: int
    """Executions by a warp."""
    conflicts: int
    """Extra passes that they take because lanes want different words of one bank."""


@dataclass(frozen=True)
class Report:
    shared_loads: list[SharedLoads] = field(default_factory=list)
    unwritten_reads: dict[int, str] = field(default_factory=dict)
    """By line, the first place where shared memory was read before anything was written there."""

    def bank_conflicts(self, instruction: str | None = None) -> int:
        """Of all loads, or of those by one instruction."""
        return sum(each.conflicts for each in self.shared_loads if instruction in (None, each.instruction))
