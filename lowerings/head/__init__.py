"""The lowering of a vocabulary head's softmax."""

from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.lowerings.head import softmax
from fp8_compile.ops.head import loss

LOWERINGS = {loss.head_softmax: Lowering(softmax.lower)}
