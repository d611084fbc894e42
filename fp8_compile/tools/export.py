"""`export`: an `ExportedProgram` with FP8 weights and FP8 matmuls, in torch's own ops."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.config import devices, selection
from fp8_compile.config.options import Options, parse_options
from fp8_compile.config.weight_format import Scheme
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.model import quantize
from fp8_compile.model.graph_inputs import without_ddp
from fp8_compile.model.parameters import Slot, slots_by_parameter, unwrapped
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.common.portable_linears import PortableWeight, rewrite_portable_linears
from fp8_compile.passes.graph.nodes import is_fp8_op
from fp8_compile.stored.base import StoredTensor
from fp8_compile.stored.head_weight import HeadWeight
from fp8_compile.stored.portable_linear import may_sum_fast, with_aligned_rows
from fp8_compile.stored.quantized_weight import QuantizedWeight
from fp8_compile.tools.explain import enabled_options


def export(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> torch.export.ExportedProgram:
    """`torch.export.export` for inference, of the model as `quantize_` would leave it.

    `model` itself is not changed. With no `options`, a model that is quantized already is taken as
    it is, and any other gets those of `enable`. The program needs only torch.
    """
    parsed = enabled_options(model) if options is None else parse_options(options)
    model = without_ddp(unwrapped(model, "export"))
    # The copy shares the model's tensors, and only its own modules are given others.
    shared = {id(x): x for x in (*model.parameters(), *model.buffers())}
    model = copy.deepcopy(model, shared)
    is_quantized = any(isinstance(weight, StoredTensor) for weight in model.parameters())
    weights = _make_portable(model, None if is_quantized and options is None else parsed)
    with torch.no_grad():
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        # This inlines the blocks of autocast and no_grad, and keeps each linear whole.
        program = program.run_decompositions({})
        by_name = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        inputs = {
            buffer: by_name[x] for x, buffer in program.graph_signature.inputs_to_buffers.items()
        }
        by_data = {
            inputs[f"{path}_data"]: replace(weight, input_scale=inputs.get(f"{path}_input_scale"))
            for path, weight in weights.items()
            if f"{path}_data" in inputs
        }
        _refuse_own_ops(program)
        rewrite_portable_linears(program.graph, by_data)
        program.graph_module.recompile()
        program = program.run_decompositions({linear_ops.dequantize_weight: _dequantize})
    return program


def _make_portable(model: nn.Module, options: Options | None) -> dict[str, PortableWeight]:
    """Put plain buffers in the place of each weight that is quantized, or that `options` select."""
    parameters = slots_by_parameter(model)
    steps, notes = [quantize.Step(slots, None) for slots in parameters], list[str]()
    if options is not None:
        steps, notes = quantize.plan(model, options, parameters)
    for step in steps:
        _check_step(step)
    if any(x.form is HeadWeight or isinstance(x.slots[0].get(), HeadWeight) for x in steps):
        notes.append("The head stays in high precision: its FP8 copy needs this package's kernels.")
    for note in notes:
        warnings.warn(note, stacklevel=3)
    found = {}
    for step in steps:
        weight = step.slots[0].get()
        if isinstance(weight, HeadWeight):
            quantize.restore_float(step.slots, False)
        elif step.form is HeadWeight:
            continue
        elif step.form is not None:
            quantize.check_values(step, weight)
            weight = quantize.quantized(step, weight)
        if isinstance(weight, QuantizedWeight):
            data, scale = with_aligned_rows(weight.qdata, weight.scale)
            matmul: Any = weight.scheme.recipe.output
            is_fast = may_sum_fast(weight.qdata, matmul)
            for slot in step.slots:
                _put_buffers(slot, weight, data, scale)
                found[slot.path] = PortableWeight(slot.fqn or "the model", weight.scheme, is_fast)
    if not found:
        raise ValueError(
            "The options select no linear's weight, so the program would have no FP8. Check "
            "include and exclude, or use torch.export.export."
        )
    return found


def _check_step(step: quantize.Step) -> None:
    weight, form, fqn = step.slots[0].get(), step.form, step.slots[0].fqn or "the model"
    if isinstance(weight, QuantizedWeight):
        form = weight.scheme
    if isinstance(form, str) or isinstance(weight, PackedTable):
        fault = "it is a packed table. Leave it in high precision"
    elif not isinstance(form, Scheme):
        return
    elif form.matrix_rows:
        fault = "it holds experts, whose FP8 matmuls need this package's kernels. Exclude it"
    elif form.block:
        fault = f"its scheme, {form}, needs this package's kernels. Use 'rowwise' or 'tensorwise'"
    elif isinstance(weight, QuantizedWeight) and not weight._is_whole():
        fault = "its weight is a part of a quantized one. Give it a weight of its own"
    elif _has_fp8_inputs(form) and (
        lack := selection.lacks(devices.facts(weight.device), form.recipe)
    ):
        fault = f"{lack}. Use the recipe 'weight_only'"
    else:
        return
    raise ValueError(f"export cannot take {fqn}: {fault}.")


def _has_fp8_inputs(scheme: Scheme) -> bool:
    return bool(scheme.recipe.output and scheme.recipe.output.left)


def _put_buffers(slot: Slot, weight: QuantizedWeight, data: Tensor, scale: Tensor) -> None:
    """Replace a parameter by its parts, and by a property that dequantizes them."""
    module, name = slot.module, slot.name
    delattr(module, name)
    module.register_buffer(f"{name}_data", data)
    module.register_buffer(f"{name}_scale", scale)
    if weight.input_scale is not None:
        module.register_buffer(f"{name}_input_scale", weight.input_scale)
    form = weight._rows(), weight.columns, weight.dtype, weight.is_transposed
    values = property(partial(_values, name, *form))
    module.__class__ = type(type(module).__name__, (type(module),), {name: values})


def _values(
    name: str, rows: int, columns: int, dtype: torch.dtype, is_transposed: bool, module: nn.Module
) -> Tensor:
    data, scale = getattr(module, f"{name}_data"), getattr(module, f"{name}_scale")
    matrix = linear_ops.dequantize_weight(data, scale, columns, None, dtype)[:rows]
    return matrix.T if is_transposed else matrix


def _dequantize(data: Tensor, scale: Tensor, columns: int, _: None, dtype: torch.dtype) -> Tensor:
    """`reference.dequantize` with no in-place op, which a decomposition may not have."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return (data[:, :columns].float() * scale).clamp(-largest, largest).to(dtype)


def _refuse_own_ops(program: torch.export.ExportedProgram) -> None:
    """Refuse this package's ops, apart from the main graph's dequantizes, which are rewritten."""
    graphs = (
        x.graph for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)
    )
    for node in (node for graph in graphs for node in graph.nodes if is_fp8_op(node)):
        if node.target is not linear_ops.dequantize_weight:
            fault = f"it runs {node.target}, which needs this package. Leave it out of the program"
        elif node.graph is not program.graph:
            fault = "it runs inside a higher-order op, such as torch.cond. Exclude it"
        else:
            continue
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        raise ValueError(f"export cannot take {(paths or [''])[-1] or 'the model'}: {fault}.")
