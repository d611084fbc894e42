"""DDP, FSDP2 and tensor parallel, against the same model in one process."""

import copy
import io
import runpy
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from distributed_helpers import (
    BLOCK_LINEARS,
    MIXED,
    Block,
    Net,
    assert_agree,
    assert_same,
    batch,
    checkpoint_blocks,
    compile_blocks,
    data_parallel_step,
    expected_of_net,
    largest_saved,
    memory,
    options,
    own_batch,
    shard,
    step,
    whole,
)
from expert_helpers import experts
from helpers import Model, fp8, nodes, profiled, reasons, rewritten, sqnr
from ranks import NCCL, on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.backend import weight_cache


@on_ranks("gloo", NCCL)
@pytest.mark.slow
def test_ddp_keeps_names_in_the_pieces_of_a_split_graph(mesh):
    # Each weight fills one of DDP's buckets, which are no smaller than 1 MiB.
    def net():
        return Net(512, 512).to(mesh.device_type)

    expected = data_parallel_step(fp8(net(), exclude="layers.1.up"), mesh, width=512)
    model = fp8(DistributedDataParallel(net(), bucket_cap_mb=1), exclude="module.layers.1.up")
    with fp8_compile.capture() as report, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        assert_same(expected, step(model, own_batch(mesh, 512)))
    assert len(report.graphs) > 2
    assert rewritten(report) == ["layers.0.up", "layers.0.down", "layers.1.down"]
    assert reasons(report) == {"layers.1.up": "excluded by 'layers.1.up'", "output": mock.ANY}


class WithLoss(Net):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        logits = self.output(x)
        target = torch.arange(32, device=x.device) % 24
        return F.cross_entropy(logits.flatten(0, 1), target), logits


@on_ranks("gloo", NCCL)
@pytest.mark.slow
def test_a_fused_head_under_ddp_and_fsdp(mesh):
    def net():
        return WithLoss(512, 512).to(mesh.device_type)

    def gradients(model, ranks):
        with fp8_compile.capture() as report:
            for rank in ranks:
                loss, logits = model(batch(rank, mesh.device_type, 512))
                (loss / len(ranks)).backward()
        assert "output" in rewritten(report) and logits.isfinite().all(), report
        return [whole(x.grad) for x in model.parameters()]

    expected = gradients(fp8(net()), range(mesh.size()))
    for model in (
        fp8(DistributedDataParallel(net(), bucket_cap_mb=1)),
        DistributedDataParallel(fp8_compile.enable(net(), options()), find_unused_parameters=True),
        shard(fp8_compile.enable(net(), options()), mesh),
    ):
        assert min(map(sqnr, expected, gradients(model, [mesh.get_local_rank()]))) > 40


def enabled_step(model, x):
    with fp8_compile.capture() as report:
        found = step(model, x)
    assert profiled(lambda: step(model, x))["aten::linear"] == 0
    assert len(rewritten(report)) == 4 and list(reasons(report)) == ["output"]
    return found, report


@on_ranks("gloo", NCCL)
def test_enable_under_ddp_compiles_each_block_whole(mesh):
    def net():
        return fp8_compile.enable(Net(512, 512).to(mesh.device_type), options())

    model = DistributedDataParallel(net(), bucket_cap_mb=1)
    found, report = enabled_step(model, own_batch(mesh, 512))
    # Forward and backward, of a block and of the head.
    assert len(report.graphs) == 4
    assert_same(data_parallel_step(net(), mesh, width=512), found)


@on_ranks("gloo", NCCL)
def test_enable_before_or_after_fsdp(mesh):
    expected = expected_of_net(mesh, "rowwise", torch.float32)
    before = shard(fp8_compile.enable(Net(), options()), mesh)
    after = fp8_compile.enable(shard(checkpoint_blocks(Net(), "full"), mesh), options())
    for model in (before, after):
        assert_agree(expected, enabled_step(model, own_batch(mesh))[0], 50)


@on_ranks()
def test_ddp_with_checkpointed_blocks(mesh):
    expected = expected_of_net(mesh, "rowwise", torch.bfloat16)
    model = DistributedDataParallel(checkpoint_blocks(Net(), "full").bfloat16())
    # DDP takes the mean of the gradients in bfloat16.
    assert_agree(expected, step(fp8(model), own_batch(mesh).bfloat16()), 50)


@on_ranks()
def test_ddp_finds_plain_matmuls_and_a_tied_head_in_every_piece(mesh):
    def forward(self, tokens):
        return F.linear(self.table(tokens) @ self.a @ self.b.T, self.table.weight)

    a, b = torch.randn(2, 512, 512).unbind()
    model = Model(forward, table=nn.Embedding(512, 512), a=a.clone(), b=b.clone())
    given = options("tensorwise")
    tokens = torch.arange(16)
    for recipe in ("tensorwise", "weight_only"):
        given["recipe"] = recipe
        compiled = torch.compile(model, backend="fp8", options=given)
        with fp8_compile.capture() as report:
            DistributedDataParallel(compiled, bucket_cap_mb=1)(tokens).sum().backward()
        assert len(report.graphs) > 2
        assert [str(op.recipe) for op in report.ops] == [recipe, recipe, "None"]
        assert "head" in report.ops[-1].reason


@on_ranks()
def test_ddp_serves_fresh_weights_between_steps(mesh):
    net = Net(512, 512, depth=1)
    ddp, x = DistributedDataParallel(net, bucket_cap_mb=1), own_batch(mesh, 512)
    model, optimizer = fp8(ddp, cache_weights=True), torch.optim.SGD(ddp.parameters(), 1e-3)
    with torch.no_grad():
        before = model(x)
    assert weight_cache.CACHE.buffers_of(net.parameters())
    step(fp8(ddp), x)
    assert not weight_cache.CACHE.buffers_of(net.parameters())
    optimizer.step()
    with torch.no_grad():
        assert sqnr(before, model(x)) < 20 < sqnr(net(x), model(x))


@pytest.mark.parametrize("checkpointing", [None, "full", "selective"])
@on_ranks("gloo", NCCL)
def test_fsdp_with_compiled_blocks(mesh, checkpointing):
    expected = expected_of_net(mesh, "rowwise", torch.bfloat16)
    model = shard(compile_blocks(Net(), "rowwise", checkpointing), mesh, mp_policy=MIXED)
    with fp8_compile.capture() as report:
        for _ in range(2):
            assert_same(expected, step(model, own_batch(mesh)))
    # One forward and one backward serve both blocks.
    assert len(report.graphs) == 2 and rewritten(report) == BLOCK_LINEARS
    recomputed = len(nodes(report, torch.ops.fp8.scaled_mm)) - 6
    assert recomputed == (checkpointing == "full")


@pytest.mark.parametrize(("units", "checkpointing"), [("blocks", "selective"), ("root", None)])
@on_ranks("gloo", NCCL)
def test_fsdp_compiled_whole(mesh, units, checkpointing):
    expected = expected_of_net(mesh, "rowwise", torch.bfloat16)
    model = checkpoint_blocks(Net(), checkpointing)
    model = fp8((shard if units == "blocks" else fully_shard)(model, mesh=mesh, mp_policy=MIXED))
    with fp8_compile.capture() as report, warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo runs")
        assert_same(expected, step(model, own_batch(mesh)))
    assert rewritten(report) == BLOCK_LINEARS


@on_ranks()
def test_fsdp_compiled_whole_tells_of_the_linears_that_run_eagerly(mesh):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.last(x)

    def doubled(self, x):
        return x * 2

    model = fp8(shard(Model(forward, layers=Net(depth=1).layers, last=Model(doubled)), mesh))
    with fp8_compile.capture() as report, pytest.warns(UserWarning, match="up, layers.0.down"):
        step(model, own_batch(mesh))
    assert list(reasons(report)) == ["layers.0.up", "layers.0.down"]


@pytest.mark.parametrize("is_in_place", [True, False])
@on_ranks()
def test_explain_sees_into_sharded_blocks_that_have_their_own_compile(mesh, is_in_place):
    model = shard(Net(depth=1), mesh)
    if is_in_place:
        model.layers[0].compile(backend="fp8", options=options())
    else:
        model.layers[0] = fp8(model.layers[0])
    before = dict(vars(model.layers[0]))
    report = fp8_compile.explain(model, (own_batch(mesh),), accuracy=True)
    assert [round(op.sqnr["output"], -1) for op in report.ops[:2]] == [30, 30]
    assert vars(model.layers[0]) == before


@on_ranks()
def test_blocks_with_options_of_their_own_are_told_apart(mesh):
    model = Net(depth=3)
    for index, layer in enumerate(model.layers):
        layer.compile(backend="fp8", options=options(exclude=[] if index else ["up"]))
    with fp8_compile.capture() as report:
        step(shard(model, mesh), own_batch(mesh))
    assert list(reasons(report)) == ["layers.0.up", "output"] and len(rewritten(report)) == 5


@pytest.mark.parametrize("recipe", ["tensorwise", "weight_only"])
@on_ranks()
def test_fsdp_frees_all_that_is_saved_of_a_weight_under_autocast(mesh, recipe):
    model, x = shard(compile_blocks(Net(), recipe), mesh), own_batch(mesh)[:1, :4]
    with torch.autocast("cpu"):
        assert largest_saved(model, x) < 64 * 128


@on_ranks()
def test_fsdp_frees_all_that_is_saved_of_stacked_experts(mesh):
    model = Model(lambda self, x: torch.bmm(x, self.experts), experts=torch.randn(2, 64, 128))
    model = fully_shard(fp8(model), mesh=mesh, reshard_after_forward=True)
    with fp8_compile.capture() as report, torch.autocast("cpu"):
        assert largest_saved(model, own_batch(mesh)[:, :4]) < 64 * 128
    assert [len(op.matmuls) for op in report.ops] == [3]


@pytest.mark.parametrize("spelling", ["F.grouped_mm", "picked"])
@on_ranks()
def test_fsdp_with_experts(mesh, spelling):
    # Three experts on two ranks, and the second gets no token.
    def net():
        torch.manual_seed(0)
        inner = experts(spelling, (5, 0, 27), n=512, dtype=torch.float32)[0]
        return fp8(Model(lambda self, x: self.inner(x.flatten(0, 1)), inner=inner))

    expected = data_parallel_step(net(), mesh, torch.bfloat16)
    torch.compiler.reset()
    model = fully_shard(net(), mesh=mesh, mp_policy=MIXED, reshard_after_forward=True)
    with fp8_compile.capture() as report:
        found = step(model, own_batch(mesh))
    assert_same(expected, found)
    assert [len(op.matmuls) for op in report.ops] == [3] and not found["inner.w"][1].any()
    assert largest_saved(model, own_batch(mesh)) < 64 * 512


@pytest.mark.slow
@on_ranks("gloo", NCCL)
def test_fsdp_takes_the_memory_that_it_does_in_bfloat16(mesh):
    device, weight_bytes = mesh.device_type, 2048 * 2048 * 2

    def measure(compile):
        with torch.device(device):
            layers = [compile(nn.Linear(2048, 2048, dtype=torch.bfloat16)) for _ in range(8)]
            x = torch.randn(16, 2048, dtype=torch.bfloat16, requires_grad=True)
        model = nn.Sequential(*(fully_shard(layer, mesh=mesh) for layer in layers))
        fully_shard(model, mesh=mesh)
        model(x).sum().backward()
        model.zero_grad()
        with memory(device) as used:
            output = model(x)
            held = used.now()
            output.sum().backward()
            return held, used.peak

    with fp8_compile.capture() as report:
        held, peak = measure(fp8)
    plain_held, plain_peak = measure(lambda layer: layer)
    print("MiB held, peak; in bf16:", *(x / 2**20 for x in (held, peak, plain_held, plain_peak)))
    assert rewritten(report)
    assert held < plain_held + weight_bytes / 16
    assert peak < plain_peak + 1.5 * weight_bytes


@on_ranks()
def test_evaluating_under_fsdp_caches_no_weight(mesh):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.weight = Block(), nn.Parameter(torch.randn(64, 64))
            self.block.compile(backend="fp8", options=options(cache_weights=True))

        def forward(self, x):
            return self.block(x)

    class Functional(Outer):
        def forward(self, x):
            return linear(x, self.weight)

    linear, x = fp8(lambda x, weight: F.linear(x, weight), cache_weights=True), own_batch(mesh)
    with torch.no_grad():
        # Its code, which keeps copies, is not to serve the sharded model.
        unsharded = Outer()
        unsharded(x)
        copies = len(weight_cache.CACHE.storages)
        assert copies
        for model in (Outer(), Functional()):
            fully_shard(model, mesh=mesh)(x)
            assert len(weight_cache.CACHE.storages) == copies


@pytest.mark.parametrize("checkpointing", [None, "selective"])
@on_ranks("gloo", NCCL)
def test_sequence_parallel(mesh, checkpointing):
    device, rank, ranks = mesh.device_type, mesh.get_local_rank(), mesh.size()
    x = batch(0, device)
    exact, expected = (
        step(nn.Sequential(*net.layers).to(device), x) for net in (Net(), compile_blocks(Net()))
    )
    torch.compiler.reset()
    model = Net().to(device)
    for layer in model.layers:
        plan = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(layer, mesh, plan)
    with fp8_compile.capture() as report:
        blocks = compile_blocks(model, "rowwise", checkpointing).layers
        found = step(nn.Sequential(*blocks), x.chunk(ranks, 1)[rank].contiguous())
    shapes = [(128 // ranks, 64), (64, 128 // ranks)] * 2
    assert [(op.weight_shape, len(op.matmuls)) for op in report.ops] == [(x, 3) for x in shapes]
    for results in (exact, expected):
        results |= {name: results[name].chunk(ranks, 1)[rank] for name in ("output", "input")}
    assert_agree(expected, found, 30)
    for name in exact:
        assert sqnr(exact[name], found[name]) > sqnr(exact[name], expected[name]) - 1


@pytest.mark.parametrize(
    ("recipe", "use_local_output"),
    [("rowwise", True), ("tensorwise", True), ("tensorwise", False)],
)
@on_ranks("gloo", NCCL)
def test_tensor_parallel_with_one_shard_100_times_larger(mesh, recipe, use_local_output):
    def train(model):
        optimizer, history = torch.optim.SGD(model.parameters(), 1e-5), []
        compiled = fp8(model, recipe=recipe)
        for index in range(5):
            optimizer.zero_grad()
            loss = whole(compiled(batch(index, mesh.device_type))).square().mean()
            loss.backward()
            gradients = torch.cat([whole(p.grad).flatten() for p in model.parameters()])
            history.append([loss.item(), gradients.norm().item()])
            optimizer.step()
        return torch.tensor(history)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    model[0].weight.data[64:] *= 100
    model.to(mesh.device_type)
    expected = train(copy.deepcopy(model))
    plan = {
        "0": ColwiseParallel(use_local_output=use_local_output),
        "2": RowwiseParallel(use_local_output=use_local_output),
    }
    with fp8_compile.capture() as report:
        found = train(parallelize_module(model, mesh, plan))
    assert rewritten(report) == ["0", "2"]
    assert expected[-1, 0] < 0.95 * expected[0, 0]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@pytest.mark.slow
@on_ranks()
def test_the_example_resumes_as_if_it_had_not_stopped(mesh, tmp_path):
    folder = Path(__file__).parents[2] / "examples"
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        example = runpy.run_path(str(folder / "train_fsdp.py"))
    small = example["SIZES"]["cpu"]._replace(width=64, layers=1, batch=2, length=16)

    def printed(steps, folder):
        with mock.patch.dict(example["SIZES"], cpu=small), redirect_stdout(io.StringIO()) as text:
            example["train"](mesh, "tensorwise", steps, folder)
        return text.getvalue().splitlines()

    straight, _, resumed = printed(4, None), printed(2, tmp_path), printed(2, tmp_path)
    if mesh.get_local_rank() == 0:
        assert straight[-1] == "8 of 8 ops run in FP8."
        assert resumed[0] == straight[1] and resumed[0].startswith("step    3")
        assert float(straight[1].split()[-1]) < float(straight[0].split()[-1])
