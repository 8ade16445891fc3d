"""Brings the C++ functions that a macro calls into its kernel."""

from typing import Any

import tilelang.language as T


def guarded(name: str, text: str) -> str:
    """`text`, in a form that a kernel may import any number of times."""
    return f"#ifndef {name.upper()}\n#define {name.upper()}{text}\n#endif\n"


def by_vendor(amd: str, nvidia: str = "") -> str:
    """C++ that is one or the other, so that a kernel need not know its GPU when it is traced."""
    # TileLang puts imported source ahead of its own includes.
    return f"\n#ifdef __HIP__\n#include <hip/hip_runtime.h>{amd}\n#else{nvidia}\n#endif\n"


def importing(*sources: str) -> Any:
    """A context that brings guarded sources. It must hold a statement that is kept.

    `T.import_source` can be called once in a kernel, and that call is left to the kernel's author.
    """
    return T.attr(0, "pragma_import_c", "".join(sources))
