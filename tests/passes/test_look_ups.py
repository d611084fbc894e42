"""The `embedding` option: look-ups in packed tables, as one launch or fused into their reader."""

import copy
import subprocess
import sys

import helpers
import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from helpers import Model, explain, nodes, reasons, rewritten, sqnr
from torch import nn

import fp8_compile
from fp8_compile import pack_rows, unpack_rows
from fp8_compile.backend import weight_cache
from fp8_compile.config import devices

FORMATS = ("fp8", "int8", "int4", "int2")
fp8_ops = torch.ops.fp8


# For a test that also holds where each call packs just the rows that it reads.
CACHED_OR_NOT = pytest.mark.parametrize("cached", [True, "auto"])


def fp8(model, dynamic=None, **options):
    return helpers.fp8(model, dynamic, **{"cache_weights": True, **options})


@pytest.fixture(params=["cpu", "sm90", GPU])
def where(request):
    """The reference, the kernels in the interpreter, and a real GPU. Gives the tensors' device."""
    if request.param == "sm90":
        with simulate("sm90"):
            yield "cpu"
    else:
        if request.param == "cpu":
            request.getfixturevalue("no_codegen")
        yield request.param


def simulate(*args, **kwargs):
    pytest.importorskip("triton")
    import simulator

    return simulator.simulate(*args, **kwargs)


def rounded(model, formats):
    """A float32 copy whose tables have the values that they would have packed."""
    model = copy.deepcopy(model).float()
    for name, format in formats.items():
        weight = model.get_submodule(name).weight
        weight.data = unpack_rows(pack_rows(weight, format), format, dim=weight.size(1))
    return model


def ragged(lengths, rows, dtype=torch.int64, device="cpu"):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.randint(rows, (sum(lengths),)).to(device, dtype), offsets.to(device, dtype)


@pytest.mark.parametrize("format", FORMATS)
@CACHED_OR_NOT
def test_a_look_up_gives_the_unpacked_rows(where, format, cached):
    table = torch.randn(9, 20) * torch.logspace(-6, 2, 9)[:, None]
    table[2], table[3, :10] = 0, table[3, :10] * 1e-5
    model = Model(lambda m, ids: m.table(ids), table=nn.Embedding.from_pretrained(table)).to(where)
    ids = torch.arange(18, dtype=torch.int32, device=where).view(2, 9) % 9
    got = fp8(model, cache_weights=cached, embedding=format)(ids)
    assert torch.equal(got, rounded(model, {"table": format})(ids))
    assert torch.equal(got[0].cpu(), unpack_rows(pack_rows(table, format), format))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dim", [4, 132])
def test_the_device_packs_the_bytes_of_pack_rows(kernel_device, format, dim):
    table = torch.randn(70, dim) * torch.logspace(-9, 3, 70)[:, None]
    table[5], table[6] = 0, 1.5
    model = Model(lambda m, ids: m.table(ids), table=nn.Embedding.from_pretrained(table))
    fp8(model.to(kernel_device), embedding=format)(torch.zeros(1, device=kernel_device).long())
    (buffer,) = weight_cache.CACHE.buffers_of(model.parameters())
    assert torch.equal(buffer.data.cpu(), pack_rows(table, format))


@CACHED_OR_NOT
def test_every_kind_of_bag_in_one_launch(where, cached):
    long = devices.BagTile().long + 3
    bags = {
        "a": nn.EmbeddingBag(5, 16, mode="sum", padding_idx=2),
        "b": nn.EmbeddingBag(7, 140, mode="mean", padding_idx=0, include_last_offset=True),
        "c": nn.EmbeddingBag(6, 10, mode="max", padding_idx=-1),
        "d": nn.EmbeddingBag(9, 12, mode="mean"),
    }
    formats = dict(zip(bags, FORMATS, strict=True))

    def forward(m, a, b, c, d, weights):
        return [
            m.a(a[0], a[1][:-1], weights),
            m.b(*b),
            m.c(c[0], c[1][:-1]),
            m.d(d),
            F.embedding_bag(a[0][:0], m.a.weight, a[1][:2] * 0, mode="max"),
        ]

    model = Model(forward, **bags).to(where).requires_grad_(False)
    a = ragged([3, 0, long, 1], 5, device=where)
    b = ragged([long, 0, 2], 7, torch.int32, where)
    c = ragged([0, 1, long] + [2] * 17, 6, device=where)
    b[0][-2:], c[0][0] = 0, 5  # Bags of nothing but padding.
    inputs = a, b, c, torch.randint(9, (3, 4), device=where), torch.randn(long + 4, device=where)
    with fp8_compile.capture() as report:
        got = fp8(model, cache_weights=cached, embedding=formats)(*inputs)
    torch.testing.assert_close(got, rounded(model, formats)(*inputs), atol=1e-5, rtol=1e-5)
    assert [op.format for op in report.ops] == list(FORMATS)
    assert len(nodes(report, fp8_ops.embedding_bags)) == 1


def recommender(count=3):
    def forward(m, dense, *bags):
        pooled = [table(bag) for table, bag in zip(m.tables, bags, strict=True)]
        return m.top(torch.cat([m.bottom(dense), *pooled], 1))

    tables = nn.ModuleList(nn.EmbeddingBag(50 + i, 16, mode="sum") for i in range(count))
    return Model(
        forward, tables=tables, bottom=nn.Linear(16, 16), top=nn.Linear(16 + 16 * count, 16)
    )


def batch(size, count=3, device="cpu"):
    bags = (torch.randint(50, (size, 4), device=device) for _ in range(count))
    return torch.randn(size, 16, device=device), *bags


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@CACHED_OR_NOT
def test_bags_that_are_joined_share_a_result_at_any_batch_size(where, dtype, cached):
    model = recommender().to(where, dtype)
    compiled = fp8(model, dynamic=True, recipe=None, cache_weights=cached, embedding="int8")
    with torch.no_grad(), fp8_compile.capture() as report:
        for size in (5, 19):
            dense, *bags = batch(size, device=where)
            assert 36 < sqnr(model(dense.to(dtype), *bags), compiled(dense.to(dtype), *bags)) < 55
    (launch,) = nodes(report, fp8_ops.embedding_bags)
    assert len(launch.meta["val"]) == 1 and len(launch.args[0]) == 3


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("dynamic", [False, True])
def test_bags_of_one_shape_share_their_offsets(dynamic):
    def forward(m, ids, shorter):
        return [m.a(ids), m.b(shorter), m.a(ids + 1), m.b(ids.int()), m.b(ids[1:]), m.b(ids)]

    model = Model(forward, a=nn.EmbeddingBag(9, 8), b=nn.EmbeddingBag(9, 8)).requires_grad_(False)
    inputs = torch.randint(8, (6, 4)), torch.randint(8, (6, 3))
    with fp8_compile.capture() as report:
        got = fp8(model, dynamic=dynamic, embedding="int8")(*inputs)
    torch.testing.assert_close(got, rounded(model, dict.fromkeys("ab", "int8"))(*inputs))
    (launch,) = nodes(report, fp8_ops.embedding_bags)
    assert len(set(launch.args[2])) == 4


@pytest.mark.usefixtures("no_codegen")
@CACHED_OR_NOT
def test_jagged_indices(cached):
    def forward(m, ids):
        return m.a(ids), m.b(ids).values()

    model = Model(forward, a=nn.EmbeddingBag(9, 8), b=nn.Embedding(9, 8)).requires_grad_(False)
    ids = torch.nested.nested_tensor_from_jagged(*ragged([2, 0, 5], 9))
    got = fp8(model, cache_weights=cached, embedding="int8")(ids)
    torch.testing.assert_close(got, rounded(model, dict.fromkeys("ab", "int8"))(ids))


def test_stored_tables_compile_to_the_same_launch(where):
    model, inputs = recommender().to(where), batch(6, device=where)
    stored = copy.deepcopy(model)
    fp8_compile.quantize_(stored, {"recipe": None, "embedding": "int4"})
    with torch.no_grad():
        with fp8_compile.capture() as report:
            got = fp8(stored, recipe=None)(*inputs)
        torch.testing.assert_close(got, fp8(model, recipe=None, embedding="int4")(*inputs))
        with pytest.raises(Exception, match="stored as 'int4', which conflicts"):
            fp8(stored, embedding="int8")(*inputs)
    assert len(nodes(report, fp8_ops.embedding_bags)) == 1
    assert rewritten(report) == [f"tables.{index}" for index in range(3)]


@pytest.mark.usefixtures("no_codegen")
@CACHED_OR_NOT
def test_a_bag_that_waits_for_another_comes_after_it(cached):
    def forward(m, ids):
        first = m.a(ids) * 2
        picked = first.argsort(1)[:, :3]
        return first + m.b(picked) + m.c(ids)

    model = Model(forward, **{name: nn.EmbeddingBag(8, 8) for name in "abc"}).requires_grad_(False)
    ids = torch.randint(8, (4, 3))
    with fp8_compile.capture() as report:
        got = fp8(model, cache_weights=cached, embedding="fp8")(ids)
    torch.testing.assert_close(got, rounded(model, dict.fromkeys("abc", "fp8"))(ids))
    assert [len(node.args[0]) for node in nodes(report, fp8_ops.embedding_bags)] == [2, 1]


def test_a_look_up_is_part_of_its_reader():
    model = Model(lambda m, ids: F.rms_norm(m.table(ids), [64]), table=nn.Embedding(50, 64))
    with simulate("gfx942", run=False) as gpu, torch.no_grad():
        fp8(model.bfloat16(), embedding="int4")(torch.zeros(8, dtype=torch.int64))
    assert gpu.names() == ["fp8_check_weights", "fp8_refresh_tables", "reduction"]


def test_tables_are_packed_once_and_stay_fresh(where):
    model, inputs = recommender().to(where), batch(6, device=where)
    compiled = fp8(model, recipe=None, embedding="int8")
    formats = {f"tables.{index}": "int8" for index in range(3)}
    with torch.no_grad():
        for write in (
            lambda weight: None,
            lambda weight: weight[inputs[2][0, 0]].add_(5),
            lambda weight: weight.data.mul_(3),
        ):
            write(model.tables[1].weight)
            torch.testing.assert_close(compiled(*inputs), rounded(model, formats)(*inputs))
        assert len(weight_cache.CACHE.buffers_of(model.parameters())) == 3
        model.tables[2].weight[7, 1] = torch.inf
        for _ in range(2):
            with pytest.raises(ValueError, match=r"52 x 16 table.*row 7.*inf"):
                compiled(*inputs)


@pytest.mark.usefixtures("no_codegen")
def test_frozen_tables_are_rewritten_in_training_and_trained_ones_are_reported():
    model, inputs = recommender(), batch(6)
    model.tables[1:].requires_grad_(False)
    compiled = fp8(model, embedding="fp8", exclude="tables.2")
    with fp8_compile.capture() as report:
        compiled(*inputs).sum().backward()
    assert rewritten(report) == ["tables.1", "bottom", "top"]
    assert (
        "being trained" in reasons(report)["tables.0"] and "excluded" in reasons(report)["tables.2"]
    )
    assert model.tables[0].weight.grad.any()
    kept = weight_cache.CACHE.buffers_of(model.tables.parameters())
    compiled = fp8(model, recipe=None, embedding="fp8", exclude="tables.2")
    with torch.no_grad():
        compiled(*inputs)
    compiled(*inputs)
    assert len(kept) == 1 and weight_cache.CACHE.buffers_of(model.tables.parameters()) == kept


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize(
    ("table", "look_up", "reason"),
    [
        (nn.Embedding(8, 8, max_norm=1), lambda t, ids: t(ids), "max_norm"),
        (nn.EmbeddingBag(8, 8, max_norm=1), lambda t, ids: t(ids), "max_norm"),
        (nn.Embedding(8, 7), lambda t, ids: t(ids), "multiple of 2"),
        (nn.Embedding(8, 8).double(), lambda t, ids: t(ids), "float64"),
        (nn.Embedding(8, 8), lambda t, ids: F.embedding(ids, 2 * t.weight), "lasts from call"),
        (
            nn.Embedding(8, 8),
            lambda t, ids: torch.cond(ids.any(), t.forward, lambda x: torch.ones(2, 3, 8), [ids]),
            "inside the body of torch's cond",
        ),
    ],
)
def test_what_cannot_be_rewritten_says_why(table, look_up, reason):
    model = Model(lambda m, ids: look_up(m.table, ids), table=table)
    (op,) = explain(model, torch.zeros(2, 3, dtype=torch.int64), embedding="int4").ops
    assert op.kind == "embedding" and not op.rewritten and reason in op.reason


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize(
    ("look_up", "message"),
    [
        (lambda w, ids: F.embedding(ids.short(), w), "Long, Int"),
        (
            lambda w, ids: F.embedding_bag(ids, w, mode="sum", per_sample_weights=ids.double()),
            "same type",
        ),
    ],
)
def test_a_wrong_dtype_is_left_for_torch_to_refuse(look_up, message):
    model = Model(lambda m, ids: look_up(m.table.weight, ids), table=nn.Embedding(8, 8))
    with fp8_compile.capture() as report, pytest.raises(RuntimeError, match=message):
        fp8(model.requires_grad_(False), embedding="int8")(torch.zeros(2, 3, dtype=torch.int64))
    assert not rewritten(report)


@pytest.mark.usefixtures("no_codegen")
def test_per_sample_weights_keep_their_gradient():
    model = Model(lambda m, *x: m.table(*x), table=nn.EmbeddingBag(8, 8, mode="sum"))
    inputs = torch.zeros(2, 3, dtype=torch.int64), None, torch.ones(2, 3, requires_grad=True)
    report = explain(model.requires_grad_(False), *inputs, backward=True, embedding="fp8")
    assert "per-sample weights" in reasons(report)["table"]


@pytest.mark.usefixtures("no_codegen")
def test_the_option_and_the_report():
    model, inputs = recommender(2), batch(6, 2)
    assert {op.kind for op in explain(model, *inputs).ops} == {"linear"}
    lines = str(explain(model, *inputs, embedding={"tables.1": "INT4"})).splitlines()
    assert "no pattern in embedding" in lines[1] and lines[2].endswith("51 x 16  int4 rows")
    assert lines[-1] == "3 of 4 ops are quantized."
    with pytest.raises(ValueError, match="Did you mean 'int8'"):
        explain(model, *inputs, embedding="int88")
    with pytest.warns(UserWarning, match="names no nn.Embedding"):
        explain(model, *inputs, embedding={"top": "int8"})


BAD_INPUTS = {
    "too large": ([0, 8], [0, 1]),
    "negative": ([0, -1], [0, 1]),
    "offsets past the end": ([0, 1], [0, 50]),
    "offsets not from zero": ([0, 1], [1, 1]),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
@pytest.mark.parametrize("where", ["cpu", "sm90"], indirect=True)
@CACHED_OR_NOT
def test_bad_input_is_an_error(where, case, cached):
    model = Model(lambda m, *x: m.table(*x), table=nn.EmbeddingBag(8, 8)).requires_grad_(False)
    inputs = list(map(torch.tensor, BAD_INPUTS[case]))
    with pytest.raises((RuntimeError, IndexError)):
        model(*inputs)
    with pytest.raises(Exception, match=r"index is outside|offsets"):
        fp8(model, cache_weights=cached, embedding="int8")(*inputs)


@pytest.mark.parametrize("index", [-1, 8])
@pytest.mark.parametrize("where", ["cpu", "sm90"], indirect=True)
@CACHED_OR_NOT
def test_a_bad_index_into_a_plain_table_is_an_error(where, index, cached):
    model = Model(lambda m, ids: m.table(ids), table=nn.Embedding(8, 8)).requires_grad_(False)
    with pytest.raises(Exception, match=r"index out of (range|bounds)"):
        fp8(model, cache_weights=cached, embedding="int8")(torch.tensor([0, index]))


@pytest.mark.gpu
def test_a_bad_index_fails_an_assertion_on_the_gpu():
    """In a process of its own, since that ends the CUDA context."""
    program = """
import torch, fp8_compile
table = torch.nn.EmbeddingBag(8, 8).cuda().requires_grad_(False)
options = {"embedding": "int8", "cache_weights": True}
compiled = torch.compile(table, backend="fp8", options=options)
print(compiled(torch.tensor([[0, 8]], device="cuda")))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "an index is outside its table" in done.stdout + done.stderr


@pytest.mark.gpu
@CACHED_OR_NOT
def test_under_cuda_graphs(cached):
    model = recommender().cuda()
    graphed = fp8(model, cache_weights=cached, embedding="fp8", mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            inputs = batch(64, device="cuda")
            model.tables[0].weight.data.mul_(2)
            assert torch.equal(
                graphed(*inputs).clone(), fp8(model, cache_weights=cached, embedding="fp8")(*inputs)
            )
