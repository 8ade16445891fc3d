"""A backend is one way in which a family of GPUs multiplies. A config says how exactly."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..layouts import Index
from ..runtime import Recipe, Target
from ..specs.gemm import GemmSpec
from ..specs.operands import kind_name
from ..tiling.schedule import Work
from .operands import GivenOperand
from .plan import Plan


class Config(ABC):
    """Says which kernel runs, with which tile, schedule and options. Each kernel has a frozen subclass."""

    factory: ClassVar[str]

    @abstractmethod
    def work(self, spec: GemmSpec, target: Target, m: Index) -> Work: ...

    @property
    def geometry(self) -> str:
        return str(self)

    @property
    def public_tile(self) -> Any:
        """This is what `Gemm.tile` shows."""
        return self

    def workspace(self, plan: Plan) -> list[Any]:
        """Gives the kernel's last arguments."""
        return []


@dataclass(frozen=True)
class Backend(ABC):
    """Offers configs for `spec`, with their costs. `lower` derives that spec from what the caller asked."""

    spec: GemmSpec
    target: Target

    nearly_as_fast: ClassVar[float] = 1.0
    """A config is not worth compiling if one that is already needed costs at most this many times more."""

    @staticmethod
    @abstractmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec | None:
        """Gives the operands as the kernels take them, or None if this backend does not support them."""

    @abstractmethod
    def candidates(self, m: int) -> Sequence[Any]: ...

    @abstractmethod
    def cost(self, config: Any, m: int) -> float:
        """Estimates a config's time. Costs only rank the candidates for one M."""

    @property
    @abstractmethod
    def anchors(self) -> Sequence[int]:
        """Configs are picked for these M, in this order. Any other M takes the best of those configs."""

    @property
    def between_anchors(self) -> Sequence[int]:
        """A config that would gain much at these M is picked too."""
        return ()

    @abstractmethod
    def operands(self, plan: Plan, config: Any, a: GivenOperand, w: GivenOperand) -> list[Any]:
        """Adds the steps that give the kernel's first arguments, up to the two tensor scales."""

    @abstractmethod
    def describe(self, config: Any, m: int) -> tuple[str, list[str]]:
        """Names the kernel, and gives reasons for it."""

    def recipe(self, config: Config, static_m: int | None = None) -> Recipe:
        return Recipe(config.factory, (self.spec, config, self.target, static_m), self.target)

    def is_fair_to_time(self, config: Any, m: int) -> bool:
        return True

    @property
    def tuning_key(self) -> dict[str, Any]:
        spec, target = self.spec, self.target
        gpu = {"arch": target.arch, "sms": target.sm_count, "emulated": target.emulated}
        return gpu | {"a": kind_name(spec.a), "w": kind_name(spec.w), "n": spec.n, "k": spec.k}

    def record(self, config: Any) -> Any:
        """Writes a config as a tuning file holds it."""
        return str(config)

    def config_of(self, record: Any, m: int) -> Config | None:
        """Reads a record. Gives None where that config does not suit this spec's epilogue or decoding."""
        return next((each for each in self.candidates(m) if self.record(each) == record), None)

    def expected_work(self, config: Config, m: int) -> Work:
        """Estimates a config's work. Each boundary between two experts is likely to cut a tile in two."""
        work = config.work(self.spec, self.target, m)
        cuts = round((used_experts(self.spec, m) - 1) * (1 - 1 / work.tokens))
        return replace(work, counted=min(m, work.token_tiles + cuts))


def used_experts(spec: GemmSpec, m: int) -> int:
    """Estimates how many experts get rows. The host has no counts, so rows are taken to choose at random."""
    return round(spec.experts * (1 - (1 - 1 / spec.experts) ** m)) if spec.experts else 1
