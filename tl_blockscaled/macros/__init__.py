"""Offers pieces of kernels, to be used inside a `T.prim_func`."""

from ..tiling.schedule import Schedule
from ..toolchain.logs import quiet_tracing_errors
from .amd.chain import ChainMma, cubic_gelu
from .bits import variable
from .block_mma import BlockMma
from .cooperative import CooperativeMma
from .epilogue import Epilogue
from .formula import sigmoid
from .jobs import Job
from .lane_codes import LaneCodes
from .matrix import QuantizedMatrix
from .operand import Operand, SharedOperand
from .output import Output, OutputParameters
from .pipelines import Pipeline, Stage
from .storage import Storage
from .warp_mma import LaneOperand, WarpMma

__all__ = [
    "BlockMma",
    "ChainMma",
    "CooperativeMma",
    "Epilogue",
    "Job",
    "LaneCodes",
    "LaneOperand",
    "Operand",
    "Output",
    "OutputParameters",
    "Pipeline",
    "QuantizedMatrix",
    "Schedule",
    "SharedOperand",
    "Stage",
    "Storage",
    "WarpMma",
    "cubic_gelu",
    "sigmoid",
    "variable",
]

quiet_tracing_errors()
