"""The lowerings of a vocabulary head: its softmax in training, and its logits in serving."""

from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.lowerings.head import logits, softmax
from fp8_compile.ops.head.logits import head_logits
from fp8_compile.ops.head.loss import head_softmax

LOWERINGS = {
    head_softmax: Lowering(softmax.lower),
    head_logits: Lowering(logits.lower, needs_fp8=False),
}
