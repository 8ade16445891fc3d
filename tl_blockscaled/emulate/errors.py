"""What the emulator raises."""


class KernelFault(RuntimeError):
    """The kernel did something that a GPU forbids or leaves undefined. The caller's tensors are unchanged."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        """The message's first words, such as "race", "deadlock" or "out of bounds"."""


class NoModel(NotImplementedError):
    """The kernel uses an instruction or a function that the emulator does not know."""

    missing = ""

    @classmethod
    def of(cls, *names: str) -> "NoModel":
        missing = ", ".join(names)
        error = cls(
            f"the emulator has no model of {missing}; write the kernel without it, or add a model "
            "to tl_blockscaled/emulate"
        )
        error.missing = missing
        return error
