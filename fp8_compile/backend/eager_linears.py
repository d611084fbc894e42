"""Tell which linear a matmul belongs to when it runs outside our graphs, and why it ran there."""

from collections.abc import Iterator

from torch import Tensor, nn

from fp8_compile.compat import dynamo
from fp8_compile.compat.modules import local_part, modules_on_stack, viewed
from fp8_compile.compat.patches import TracedBackend
from fp8_compile.config.recipes import Recipe
from fp8_compile.model.regions import region_of
from fp8_compile.report import OpReport
from fp8_compile.stored.quantized_weight import QuantizedWeight

NOT_COMPILED = (
    "no compiled forward calls it (generate, PEFT and Lightning go around a model's own compile); "
    "give its model to fp8_compile.enable"
)
SKIPPED = (
    "Dynamo runs it eagerly (a graph break in a loop or a checkpoint, too many recompiles, or "
    "compile() on a class of torch's); use fp8_compile.enable(model)"
)
SKIPPED_IN_REGION = (
    "Dynamo runs it eagerly, as under torch.func or a FLOP counter and for sparse inputs; "
    "TORCH_LOGS=graph_breaks,recompiles shows other causes"
)
AROUND_BLOCKS = (
    "the module that loops over the blocks multiplies by it, and that loop is not compiled; "
    "call it as a module of its own"
)
OTHER_BACKEND = "another backend runs it; use backend='fp8' or fp8_compile.enable(model)"


def find(left: Tensor, right: Tensor, recipe: Recipe | None) -> tuple[OpReport, Tensor] | None:
    """The entry of the linear whose matmul this is, with no name yet, and its weight.

    It has a `recipe` if it has run on the bytes of a quantized weight.
    """
    caller = next(modules_on_stack(), None)
    for operand, features, tokens in ((right, -2, left), (left, -1, right)):
        if operand.dim() >= 2 and (weight := next(_sources(operand, caller), None)) is not None:
            in_features, out_features = operand.size(features), operand.size(-3 - features)
            if weight.dim() == 2 and in_features in weight.shape:
                # The operand may be one chunk of a head's rows.
                out_features = weight.numel() // max(in_features, 1)
            op = OpReport(
                fqn="",
                kind="linear",
                rewritten=recipe is not None,
                reason=f"it is not fused: {_cause(caller)}" if recipe else _cause(caller),
                input_shape=(tokens.numel() // max(in_features, 1), in_features),
                weight_shape=(out_features, in_features),
                recipe=recipe,
                matmuls=("output",) if recipe else (),
            )
            return op, weight
    return None


def _sources(operand: Tensor, caller: nn.Module | None) -> Iterator[Tensor]:
    """The parameter that a matrix is a view of, or else one of which it is a converted copy."""
    if isinstance(base := viewed(operand), nn.Parameter):
        yield base
    if caller is not None and isinstance(operand, QuantizedWeight):
        yield from (x for x in caller.parameters() if getattr(x, "qdata", None) is operand.qdata)
    if caller is None or type(operand) is not Tensor:
        return
    # Inference tensors and the code of another backend keep no record of what a view is of.
    plain = (x for x in caller.parameters() if type(x) is nn.Parameter and x.dim() >= 2)
    yield from (x for x in plain if x.data_ptr() == operand.data_ptr() != 0)
    # Autocast, a quantized weight or a parametrization has made a copy, which only its sizes link
    # to the parameter.
    sizes = sorted(operand.shape[-2:] if operand.stride(0) == 0 else operand.shape)
    for name, x in caller.named_parameters():
        is_copied = x.dtype != operand.dtype or type(x) is not nn.Parameter
        is_own = name.startswith("parametrizations.") or (is_copied and name.count(".") <= 1)
        if is_own and sorted(local_part(x).shape) == sizes:
            yield x


def _cause(caller: nn.Module | None) -> str:
    region, backend = caller is not None and region_of(caller), dynamo.backend_of_running_call()
    if region and region.holds_blocks:
        return AROUND_BLOCKS
    if backend is None:
        return SKIPPED_IN_REGION if region else NOT_COMPILED
    if not isinstance(backend, TracedBackend):
        return OTHER_BACKEND
    return SKIPPED_IN_REGION if region else SKIPPED
