"""No compile gets another's code, from Dynamo's cache or from the ones on disk."""

import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from helpers import Model, fp8, mlp, results, rewritten
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.utils import fresh_cache

import fp8_compile
from fp8_compile.config import devices

OPTIONS = [
    {"recipe": "rowwise"},
    {"recipe": "tensorwise"},
    {"recipe": "rowwise_with_gw_hp"},
    {"recipe": None},
    {"exclude": "0"},
    {"overrides": {"0": "tensorwise"}},
]


@pytest.fixture(autouse=True)
def empty_disk_cache():
    counters.clear()
    with fresh_cache():
        yield


def fingerprint(compiled, x):
    return tuple(tensor.double().sum().item() for tensor in results(compiled, x).values())


def test_recipes_stay_apart_in_a_process_and_on_disk(device):
    model, x = mlp(32, 32, 32, bias=False).to(device), torch.randn(16, 32, device=device)
    cold = [fingerprint(fp8(model, **options), x) for options in OPTIONS]
    assert len(set(cold)) == len(OPTIONS)
    assert [fingerprint(fp8(model, **options), x) for options in OPTIONS] == cold
    assert counters["aot_autograd"]["autograd_cache_hit"] == 0

    torch.compiler.reset()
    assert [fingerprint(fp8(model, **options), x) for options in OPTIONS[::-1]] == cold[::-1]
    assert counters["aot_autograd"]["autograd_cache_hit"] == len(OPTIONS)


def test_an_options_dict_that_is_edited_and_passed_again():
    model, x = mlp(32, 32, bias=False), torch.randn(16, 32)
    options = {"recipe": "rowwise", "exclude": []}
    first = torch.compile(model, backend="fp8", options=options)
    rowwise = first(x)
    options["recipe"] = "tensorwise"
    assert not torch.equal(torch.compile(model, backend="fp8", options=options)(x), rowwise)
    options["recipe"] = "rowwise"
    options["exclude"].append("0")
    assert torch.equal(torch.compile(model, backend="fp8", options=options)(x), model(x))
    assert torch.equal(first(x), rowwise)


def test_an_options_dict_that_is_edited_before_either_call_has_run(no_codegen):
    model, x, options = mlp(32, 32, bias=False), torch.randn(16, 32), {"exclude": []}
    first = torch.compile(model, backend="fp8", options=options)
    options["exclude"].append("0")
    second = torch.compile(model, backend="fp8", options=options)
    assert not torch.equal(first(x), model(x)) and torch.equal(second(x), model(x))


def test_overrides_in_another_order(no_codegen):
    model, x = mlp(32, 32, bias=False), torch.randn(16, 32)
    assert not torch.equal(fp8(model, overrides={"*": "rowwise", "0": None})(x), model(x))
    assert torch.equal(fp8(model, overrides={"0": None, "*": "rowwise"})(x), model(x))


def test_compiling_ahead_of_time(tmp_path):
    model, x = mlp(32, 32, 32, bias=False).requires_grad_(False), torch.randn(16, 32)

    def function(model, x):
        return model(x)

    options = {"exclude": "1"}
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(function, backend="fp8", fullgraph=True, options=options)
        ahead = compiled.aot_compile(((model, x), {}))
    ahead.save_compiled_function(str(tmp_path / "saved"))
    with (tmp_path / "saved").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    expected = fp8(model, **options)(x)
    assert torch.equal(ahead(model, x), expected) and torch.equal(loaded(model, x), expected)


@pytest.mark.parametrize("has_entries", [True, False])
def test_a_report_that_is_opened_after_a_hit_in_the_cache(has_entries):
    model, x = mlp(32, 32, bias=False).requires_grad_(False), torch.randn(16, 32)
    expected = fp8(model)(x)
    if not has_entries:
        shutil.rmtree(Path(cache_dir(), "fp8_compile"))
    torch.compiler.reset()
    compiled = fp8(model)
    assert torch.equal(compiled(x), expected)
    with fp8_compile.capture() as report:
        compiled(x)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1 and rewritten(report) == ["0"]


def test_the_same_graph_under_other_names():
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(16, 32)
    for name in ("body", "lm_head", "body"):
        torch.compiler.reset()
        model = nn.Sequential(OrderedDict([(name, layer)]))
        assert torch.equal(fp8(model)(x), model(x)) == (name == "lm_head")


def test_the_same_graph_with_a_parameter_and_with_an_activation():
    x, other = torch.randn(32, 32), torch.randn(32, 32, requires_grad=True)
    for right in (other, nn.Parameter(other.detach())):
        torch.compiler.reset()
        exact = torch.equal(fp8(lambda a, b: a @ b)(x, right), x @ right)
        assert exact == (right is other)


@pytest.mark.slow
def test_the_same_graph_under_each_autocast():
    model, x = mlp(32, 32, bias=False), torch.randn(16, 32)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert fp8(model)(x).dtype == dtype


def test_a_card_with_other_dtypes_gets_its_own_code(monkeypatch):
    model, x = mlp(32, 32, bias=False), torch.randn(16, 32)
    before = fingerprint(fp8(model, recipe="tensorwise"), x)
    fnuz = devices.Device(name="cpu", e4m3=torch.float8_e4m3fnuz)
    monkeypatch.setitem(devices.DEVICES, "cpu", fnuz)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="emulated"):
        assert fingerprint(fp8(model, recipe="tensorwise"), x) != before


def test_a_warm_cache_still_reports_and_warns():
    model, x = (
        Model(lambda m, x: m.layer(x), layer=nn.Linear(32, 32, bias=False)),
        torch.ones(4, 32),
    )
    for _ in range(2):
        torch.compiler.reset()
        with pytest.warns(UserWarning, match="'typo' has no effect"):
            results(fp8(model, exclude="typo"), x)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1

    torch.compiler.reset()
    counters.clear()
    with fp8_compile.capture() as report, pytest.warns(UserWarning, match="'typo' has no effect"):
        results(fp8(model, exclude="typo"), x)
    assert rewritten(report) == ["layer"] and len(report.graphs) == 2
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
