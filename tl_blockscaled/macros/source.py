"""Brings the C++ functions that a macro calls into its kernel, and notes which GPUs can run them."""

from typing import Any

import tilelang.language as T

from ..atoms import Atom
from ..toolchain.lowering import ATOM_NOTE


def guarded(name: str, text: str) -> str:
    """Wraps `text` so that a kernel may import it any number of times."""
    return f"#ifndef {name.upper()}\n#define {name.upper()}{text}\n#endif\n"


def by_vendor(amd: str, nvidia: str = "") -> str:
    """Gives C++ that picks its vendor's text, so that a kernel need not know its GPU when it is traced."""
    # TileLang puts imported source ahead of its own includes.
    return f"\n#ifdef __HIP__\n#include <hip/hip_runtime.h>{amd}\n#else{nvidia}\n#endif\n"


def importing(*sources: str) -> Any:
    """Gives a context that imports guarded C++. It must hold a statement that TileLang does not remove.

    `T.import_source` can be called only once in a kernel, and that call is left to the kernel's author.
    """
    return T.attr(0, "pragma_import_c", "".join(sources))


def note_archs(atom: Atom) -> str:
    """Gives a line of source that says which GPUs have `atom`. Lowering refuses the kernel for any other."""
    return ATOM_NOTE.format(repr(atom), " and ".join(atom.archs))
