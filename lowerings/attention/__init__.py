"""The lowering of attention."""

from fp8_compile.lowerings.attention import launcher
from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.ops.attention import operands

LOWERINGS = {operands.attention: Lowering(launcher.lower)}
