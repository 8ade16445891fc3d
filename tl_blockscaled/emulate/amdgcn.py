"""The models of AMD's instructions that kernels write as assembly. Those with a builtin are in shim/hip.h."""

from .ptx.table import statement

for _name, _sources in (("fma", "{1}, {2}, {3}"), ("mul", "{1}, {2}, 0"), ("max", "{1}, {2}, 0")):
    statement(
        f"v_pk_{_name}_f16",
        f"{{0}} = emu::compute(emu::Operation::{_name}, emu::Type::f16, 2, emu::Rounding::rn, 0, "
        f"{_sources});",
    )
