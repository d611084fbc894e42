"""`enable_fp8_all_gather_`, against the same model in one process."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_helpers import (
    BLOCK_LINEARS,
    MIXED,
    Net,
    assert_agree,
    assert_same,
    batch,
    compile_blocks,
    data_parallel_step,
    expected_of_net,
    largest_saved,
    options,
    own_batch,
    shard,
    step,
    whole,
)
from helpers import Model, exact_results, fp8, mlp, nodes, randn, results, rewritten
from ranks import NCCL, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_compile
from fp8_compile import enable_fp8_all_gather_
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme, format_of
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.quantized_weight import QuantizedWeight

each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])


class Conv1D(nn.Module):
    def __init__(self, in_features, nf):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(in_features, nf) / 8)

    def forward(self, x):
        return x @ self.weight


def gathering(model, recipe="tensorwise", **more):
    enable_fp8_all_gather_(model, options(recipe, **more))
    return model


def traffic(model, x):
    """The bytes that this rank sends to gather weights in a step, and its count of all-reduces."""
    gather = next(
        name for name in ("all_gather_single", "all_gather_into_tensor") if name in vars(dist)
    )
    with (
        mock.patch.object(dist, gather, wraps=getattr(dist, gather)) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
    ):
        model(x).sum().backward()
    sent = ([*call.args, *call.kwargs.values()][1] for call in gathers.call_args_list)
    return sum(part.nbytes for part in sent), reduces.call_count


@each_recipe
@on_ranks("gloo", NCCL)
@pytest.mark.slow
def test_the_gathered_bytes_feed_both_passes(mesh, recipe):
    expected = expected_of_net(mesh, recipe, torch.bfloat16)
    model = shard(compile_blocks(gathering(Net(), recipe), recipe), mesh, mp_policy=MIXED)
    with fp8_compile.capture() as report:
        for _ in range(2):
            assert_same(expected, step(model, own_batch(mesh)))
    assert len(report.graphs) == 2 and rewritten(report) == BLOCK_LINEARS
    assert len(nodes(report, torch.ops.fp8.scaled_mm)) == 6
    assert not nodes(report, torch.ops.fp8.dequantize_weight)
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())


@each_recipe
@on_ranks()
def test_half_the_bytes_are_sent(mesh, recipe):
    def sent(model):
        for layer in model:
            fully_shard(layer, mesh=mesh, mp_policy=MIXED)
        return traffic(fully_shard(model, mesh=mesh), own_batch(mesh).requires_grad_())

    model = mlp(64, 256, 64, bias=False)
    # Each rank sends its half of both weights, in forward and in backward.
    assert sent(copy.deepcopy(model)) == (2 * 64 * 256 * 2, 0)
    assert sent(gathering(model, recipe)) == (2 * 64 * 256, 2)


@each_recipe
@on_ranks("gloo", NCCL)
def test_any_shards_gather_to_the_whole_weight_quantized(mesh, recipe):
    operand = RECIPES[recipe].output.right
    cases = [((rows, 40), 0) for rows in (1, 3, 129, 255, 257)] + [((256, 256), 0), ((33, 300), 1)]
    for (rows, columns), dim in cases:
        for poison in (None, torch.nan, -torch.inf):
            layer = nn.Linear(columns, rows, bias=False, device=mesh.device_type)
            weight = layer.weight.detach().mul_(
                torch.logspace(-3, 3, rows).to(layer.weight)[:, None]
            )
            if poison:
                weight[-1, -1] = poison
            weight = weight.clone()
            fully_shard(
                gathering(layer, recipe), mesh=mesh, shard_placement_fn=lambda _, d=dim: Shard(d)
            )
            for factor in (1, 3):
                layer.weight.data.mul_(factor)
                layer.unshard()
                data, scale = reference.quantize_matrix(
                    weight * factor,
                    layer.weight.qdata.dtype,
                    False,
                    operand.power_of_two,
                    format_of(operand),
                )
                found = layer.weight.qdata[:, :columns].float(), layer.weight.scale
                expected = data[:, :columns].float(), scale
                torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
                gathered = layer.weight
                layer.reshard()
                assert gathered.qdata.untyped_storage().nbytes() == 0


@each_recipe
@on_ranks()
def test_uneven_transposed_frozen_and_tied_weights(mesh, recipe):
    def forward(self, x):
        return self.second(self.first(self.frozen(self.across(self.odd(x)))).relu())

    def net():
        torch.manual_seed(0)
        parts = {"odd": nn.Linear(64, 131), "across": Conv1D(131, 150)}
        parts |= {"frozen": nn.Linear(150, 33).requires_grad_(False)}
        model = Model(forward, **parts, first=nn.Linear(33, 33), second=nn.Linear(33, 33))
        model.second.weight = model.first.weight
        return model

    expected = data_parallel_step(fp8(net(), recipe=recipe), mesh)
    model = fully_shard(gathering(net(), recipe), mesh=mesh, reshard_after_forward=True)
    with fp8_compile.capture() as report:
        # With no recipe of its own, the compile follows the weights.
        assert_same(expected, step(fp8(model), own_batch(mesh)))
    assert [str(op.recipe) for op in report.ops] == [recipe] * 5
    assert not nodes(report, torch.ops.fp8.dequantize_weight)
    before = whole(model.first.weight).clone()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert model.second.weight is model.first.weight
    assert not torch.equal(whole(model.second.weight), before)


@on_ranks()
def test_linears_of_several_shapes_that_are_compiled_one_by_one(mesh):
    model = gathering(mlp(64, 48, 144, 32), "blockwise")
    model = nn.Sequential(*(fully_shard(fp8(layer), mesh=mesh) for layer in model))
    with fp8_compile.capture() as report:
        step(fully_shard(model, mesh=mesh), own_batch(mesh))
    assert [len(op.matmuls) for op in report.ops] == [3, 3, 3]
    assert not nodes(report, torch.ops.fp8.dequantize_weight)


@on_ranks()
def test_a_head_that_is_tied_to_its_embedding_is_gathered_as_floats(mesh):
    def forward(self, tokens):
        return self.lm_head(self.inner(self.table(tokens)))

    model = Model(forward, table=nn.Embedding(33, 64), inner=nn.Linear(64, 64))
    model.lm_head = nn.Linear(64, 33)
    model.lm_head.weight = model.table.weight
    alone, tokens = copy.deepcopy(model), torch.arange(16)
    with pytest.warns(UserWarning, match="lm_head is gathered in high precision.*tied to table"):
        fully_shard(gathering(model, quantize_head="plain"), mesh=mesh)
    for each in (alone, model):
        fp8(each, recipe="tensorwise", quantize_head="plain")(tokens).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert model.lm_head.weight is model.table.weight
    torch.testing.assert_close(whole(model.table.weight), alone.table.weight)


@pytest.mark.parametrize("way", ["checkpointed", "autocast", "left in floats"])
@on_ranks()
def test_no_gathered_weight_is_kept_for_backward(mesh, way):
    recipe = {"checkpointed": "tensorwise", "autocast": "blockwise"}.get(way)
    model = gathering(Net(), recipe or "tensorwise")
    compile_blocks(model, recipe, "full" if way == "checkpointed" else None)
    shard(model, mesh)
    with torch.autocast("cpu", enabled=way == "autocast"):
        assert largest_saved(model, own_batch(mesh)[:1, :4]) < 64 * 128


@pytest.mark.parametrize("is_enabled_first", [True, False])
@on_ranks()
def test_with_tensor_parallel(mesh, is_enabled_first):
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))

    def run(before, after):
        model = before(Net(depth=1))
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model.layers[0], grid["tensor"], plan)
        model = shard(compile_blocks(after(model), "tensorwise"), grid["data"])
        return step(model, torch.randn(16, 64))

    expected = run(lambda x: x, lambda x: x)
    with fp8_compile.capture() as report:
        assert_same(expected, run(*[gathering, lambda x: x][:: 1 if is_enabled_first else -1]))
    inputs = report.graphs[0].graph.find_nodes(op="placeholder")
    assert sum(getattr(x.meta["val"], "dtype", None) == torch.float8_e4m3fn for x in inputs) == 2
    assert not nodes(report, torch.ops.fp8.dequantize_weight)


@on_ranks()
def test_a_checkpoint_is_like_any_other_and_resumes(mesh, tmp_path):
    def job(prepare):
        with torch.device("meta"):
            model = prepare(Net(64, 131))
        shard(model, mesh, mp_policy=MIXED).to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.1)
        return model, torch.optim.AdamW(model.parameters())

    def train(model, optimizer):
        found = step(model, own_batch(mesh))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return found

    def state(*job):
        return dict(zip(("model", "optimizer"), get_state_dict(*job), strict=True))

    def resume(model, optimizer):
        loaded = state(model, optimizer)
        dcp.load(loaded, checkpoint_id=tmp_path)
        parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
        set_state_dict(model, optimizer, **parts)
        return model, optimizer

    first = job(gathering)
    train(*first)
    dcp.save(state(*first), checkpoint_id=tmp_path)
    assert not any(b"fp8_compile" in file.read_bytes() for file in tmp_path.iterdir())
    plain, resumed = resume(*job(lambda x: x)), resume(*job(gathering))
    torch.testing.assert_close(*(state(*x)["model"] for x in (first, plain)), rtol=0, atol=0)
    assigned, _ = job(gathering)
    assigned.load_state_dict(copy.deepcopy(plain[0].state_dict()), assign=True)
    assert_same(step(first[0], own_batch(mesh)), step(assigned, own_batch(mesh)))
    for _ in range(2):
        assert_same(train(*first), train(*resumed))


@on_ranks("gloo", NCCL)
def test_offloading_accumulating_and_evaluating(mesh):
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    x, found = own_batch(mesh), []
    for settings in ({}, {"offload_policy": offload}):
        model = shard(gathering(Net()), mesh, **settings)
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.01, foreach=True).step()
        with torch.inference_mode():
            found.append({"output": model(x)})
    assert_same(*found)
    model = Net().to(mesh.device_type)
    for rank in range(mesh.size()):
        (model(batch(rank, mesh.device_type)).sum() * 2 / mesh.size()).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_agree({"output": model(x)}, found[0], 15)


@on_ranks()
def test_a_sharded_model_is_refused(mesh):
    with pytest.raises(ValueError, match="before fully_shard"):
        gathering(shard(Net(), mesh))


@pytest.mark.parametrize(
    "given",
    [
        None,
        {"recipe": "rowwise_with_gw_hp"},
        {"recipe": "weight_only"},
        {"recipe": {"base": "tensorwise", "grad_input": None}},
        {"recipe": "tensorwise", "overrides": {"1": "rowwise"}},
    ],
)
def test_other_recipes_are_refused_and_change_nothing(given):
    model = mlp(16, 16, 16)
    before = list(map(id, model.parameters()))
    with pytest.raises(ValueError, match=r"one FP8 copy.*'tensorwise' and 'blockwise'"):
        enable_fp8_all_gather_(model, given)
    assert list(map(id, model.parameters())) == before


def test_weights_that_are_not_floats_are_refused_and_an_empty_choice_warns():
    with pytest.raises(ValueError, match="float64"):
        gathering(mlp(16, 16).double())
    stored = mlp(16, 16)
    fp8_compile.quantize_(stored)
    with pytest.raises(ValueError, match="special kind"):
        gathering(stored)
    with pytest.warns(UserWarning, match="changed nothing"):
        gathering(mlp(16, 16), exclude="0")


def test_a_model_that_is_never_sharded_works_as_before(no_codegen):
    plain, x = mlp(32, 48, 16), randn(8, 32)
    model = gathering(gathering(copy.deepcopy(plain)))
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    model = copy.deepcopy(torch.load(file, weights_only=False)).bfloat16()
    for each in (plain.bfloat16(), model):
        each[0].weight.data = each[0].weight.data * 2
    assert hasattr(model[0].weight, "fsdp_pre_all_gather")
    assert all(type(value) is torch.Tensor for value in model.state_dict().values())
    assert_same(*(results(fp8(each, recipe="tensorwise"), x) for each in (plain, model)))


def test_the_transposed_bytes_on_each_card(kernel_device):
    plain = nn.Sequential(nn.Linear(144, 131, bias=False), Conv1D(131, 160))
    plain.to(kernel_device, torch.bfloat16)
    model, x = copy.deepcopy(plain), randn(32, 144, device=kernel_device)
    for layer, recipe in zip(model, ("blockwise", "tensorwise"), strict=True):
        weight = QuantizedWeight.of(layer.weight, Scheme(recipe=RECIPES[recipe]))
        layer.weight = nn.Parameter(weight)
    with fp8_compile.capture() as report:
        assert_agree(exact_results(plain, x), results(fp8(model), x), 20)
    assert not nodes(report, torch.ops.fp8.dequantize_weight)


def test_a_shard_moves_to_another_device_under_inference_mode():
    weight = gathering(nn.Linear(16, 16)).weight
    with torch.inference_mode():
        moved = weight.to("meta")
    assert type(moved) is type(weight) and moved.floats.is_meta
