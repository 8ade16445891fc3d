"""The GPU architectures that kernels are built for. Elsewhere an architecture is just its name."""

from dataclasses import dataclass
from functools import cache

import torch

VECTOR_BYTES = 16
"""The widest load or store of one thread on all of them, and the alignment that it needs."""

MAX_GRID = (2**31 - 1, 65_535, 65_535)
"""The most blocks that a launch can have along x, y and z."""


@dataclass(frozen=True)
class Arch:
    name: str
    capability: tuple[int, ...]
    """CUDA's compute capability. AMD's GPUs have none."""
    shared_bytes: int
    """The most shared memory that one block can have."""
    first_cuda: tuple[int, ...]
    """The oldest CUDA release that builds our kernels for it."""
    converts_e2m1: bool
    """Whether one instruction rounds float32 to e2m1."""
    typical_sms: int
    """What tiles are chosen for with no card at hand."""
    lanes: int = 32
    """Threads in a warp, which AMD calls a wave."""
    has_wgmma: bool = False

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def predates_hopper(self) -> bool:
        """Ampere and Ada have no TMA, clusters or dependent launch, and later GPUs can run their PTX."""
        return not self.is_amd and self.capability < (9, 0)

    def check_shared_bytes(self, needed: int, what: str) -> None:
        if needed > self.shared_bytes:
            raise ValueError(
                f"{what} needs {needed:,} bytes of shared memory and {self.name} gives a block "
                f"{self.shared_bytes:,}; use fewer stages or a smaller tile"
            )


ARCHS = {
    arch.name: arch
    for arch in (
        # The typical cards are an H100 SXM, an RTX 5090, a GB10, a B200, a B300, a Jetson Thor, an A100,
        # an RTX 3090, a Jetson AGX Orin, an RTX 4090, an MI355X and an RX 9070 XT.
        Arch("sm_90a", (9, 0), 232_448, (12, 3), converts_e2m1=False, typical_sms=132, has_wgmma=True),
        Arch("sm_120a", (12, 0), 101_376, (12, 8), converts_e2m1=True, typical_sms=170),
        Arch("sm_121a", (12, 1), 101_376, (12, 9), converts_e2m1=True, typical_sms=48),
        Arch("sm_100a", (10, 0), 232_448, (12, 9), converts_e2m1=True, typical_sms=148),
        Arch("sm_103a", (10, 3), 232_448, (12, 9), converts_e2m1=True, typical_sms=148),
        Arch("sm_110a", (11, 0), 232_448, (13, 0), converts_e2m1=True, typical_sms=20),
        Arch("sm_80", (8, 0), 166_912, (12, 3), converts_e2m1=False, typical_sms=108),
        Arch("sm_86", (8, 6), 101_376, (12, 3), converts_e2m1=False, typical_sms=82),
        Arch("sm_87", (8, 7), 166_912, (12, 3), converts_e2m1=False, typical_sms=16),
        Arch("sm_89", (8, 9), 101_376, (12, 3), converts_e2m1=False, typical_sms=128),
        Arch("gfx950", (), 163_840, (), converts_e2m1=False, typical_sms=256, lanes=64),
        Arch("gfx1201", (), 65_536, (), converts_e2m1=False, typical_sms=32),
    )
}


def get_arch(name: str) -> Arch:
    if not isinstance(name, str):
        raise TypeError(f"an architecture is a name such as 'sm_120a', not {name!r}")
    if name in ARCHS:
        return ARCHS[name]
    specific = name.removesuffix("f") + "a"
    if specific in ARCHS:
        raise ValueError(
            f"{name!r} does not have all the instructions that these kernels use; write {specific!r}"
        )
    raise ValueError(f"unsupported architecture {name!r}; choose from {', '.join(ARCHS)}")


def arch_of_capability(capability: tuple[int, int], gpu: str = "this GPU") -> str:
    """The architecture for a compute capability such as (12, 0)."""
    nvidia = sorted((arch for arch in ARCHS.values() if not arch.is_amd), key=lambda arch: arch.capability)
    for arch in nvidia:
        if arch.capability == tuple(capability):
            return arch.name
    supported = ", ".join("{}.{} ({})".format(*arch.capability, arch.name) for arch in nvidia)
    raise RuntimeError(
        f"{gpu} has compute capability {capability[0]}.{capability[1]}, and there are kernels only for "
        f"{supported}; use such a GPU, or move the tensors to the CPU with .cpu()"
    )


def arch_of_device(device: torch.device | str | int) -> str:
    """The architecture of a CUDA device."""
    if not isinstance(device, int):
        device = device if isinstance(device, torch.device) else torch.device(device)
        if device.type != "cuda":
            raise ValueError(
                f"there are no kernels for '{device}' tensors; move them to the CPU or a 'cuda' device"
            )
        device = torch.cuda.current_device() if device.index is None else device.index
    return _arch_of_gpu(device)


@cache
def _arch_of_gpu(index: int) -> str:
    gpu = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
    if torch.version.hip is None:
        return arch_of_capability(torch.cuda.get_device_capability(index), gpu)
    # PyTorch calls AMD's GPUs "cuda" too, and some report the capabilities 9.0 and 12.0.
    name = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
    if name not in ARCHS:
        supported = " and ".join(arch.name for arch in ARCHS.values() if arch.is_amd)
        raise RuntimeError(
            f"{gpu} is a {name}, and of AMD's GPUs there are kernels only for {supported}; "
            "use such a GPU, or move the tensors to the CPU with .cpu()"
        )
    return name
