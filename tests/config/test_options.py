import dataclasses
import json

import pytest
import torch
from helpers import fp8, mlp, randn

import fp8_compile
from fp8_compile import Matmul, Operand, Recipe
from fp8_compile.config.options import parse_options
from fp8_compile.config.recipes import RECIPES, parse_recipe


def test_the_default_is_rowwise():
    assert parse_options().recipe == RECIPES["rowwise"]


def test_recipe_names_ignore_case():
    assert (
        parse_recipe("TensorWise") == parse_recipe({"base": "TENSORWISE"}) == RECIPES["tensorwise"]
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_survives_json(name):
    assert parse_recipe(json.loads(json.dumps(dataclasses.asdict(RECIPES[name])))) == RECIPES[name]
    assert str(RECIPES[name]) == name


def test_a_dict_changes_its_base_at_any_depth():
    assert parse_recipe({"base": "rowwise", "grad_weight": None}) == RECIPES["rowwise_with_gw_hp"]
    recipe = parse_recipe({"base": "rowwise", "grad_input": {"left": {"dtype": "e5m2"}}})
    assert recipe.grad_input == Matmul(
        left=Operand(dtype="e5m2", power_of_two=True), right=Operand(power_of_two=True)
    )
    assert recipe.output == RECIPES["rowwise"].output


def test_recipes_are_frozen_and_hashable():
    assert len({*RECIPES.values(), parse_recipe({"base": "rowwise"})}) == len(RECIPES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        RECIPES["rowwise"].output = None


def with_output(**fields):
    return {"recipe": {"base": "rowwise", "output": fields}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipie": "rowwise"}, "Unknown option 'recipie'. Did you mean 'recipe'"),
        ({"max_autotun": True}, "Did you mean 'max_autotune'"),
        ({"max_autotune": "yes"}, "'max_autotune' takes a bool"),
        ({"recipe": "rowise"}, "Unknown recipe 'rowise'. Did you mean 'rowwise'"),
        ({"recipe": 8}, "A recipe is one of"),
        ({"recipe": {"base": None}}, "Unknown recipe None"),
        ({"recipe": {"base": "rowwise", "grad_weights": None}}, "Did you mean 'grad_weight'"),
        ({"recipe": {"output": None}}, r"lacks \['grad_input', 'grad_weight'\].*'base'"),
        ({"recipe": {"base": "rowwise", "output": "rowwise"}}, "recipe.output must be a dict"),
        (with_output(left={"dtype": "e4m4"}), "recipe.output.left.*Did you mean 'e4m3'"),
        (with_output(left={"granularity": [1, 64]}), r"no kernel for .* \[1, 64\]"),
        (with_output(left={"power_of_two": "false"}), "power_of_two must be True or False"),
        (with_output(left=None, right=None), "needs a left or a right"),
        (with_output(fast_accum=1), "fast_accum must be True or False"),
        ({"force": "false"}, "force must be True or False"),
        ({"quantize_head": None}, "quantize_head must be 'auto', 'plain', True or False"),
        ({"exclude": [0]}, "exclude takes a glob or a list of globs"),
        ({"include": lambda name: True}, "include takes a glob or a list of globs"),
        ({"overrides": ["mlp"]}, "overrides takes a dict from glob to recipe"),
        ({"overrides": {"mlp": "tensor"}}, "Did you mean 'tensorwise'"),
        ({"mode": "reduce_overhead"}, "Did you mean 'reduce-overhead'"),
        ("rowwise", "options must be a dict"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        parse_options(options)


def test_recipe_classes_check_their_fields():
    with pytest.raises(ValueError, match=r"Recipe\.output must be an fp8_compile\.Matmul"):
        Recipe(output=Operand(), grad_input=None, grad_weight=None)


def test_a_bad_option_stops_the_compile():
    with pytest.raises(Exception, match="Did you mean 'rowwise'"):
        fp8(mlp(16, 16), recipe="rowise")(torch.randn(4, 16))


def test_an_inductor_option_wins_over_the_mode():
    settings = parse_options({"mode": "max-autotune", "triton.cudagraphs": False}).inductor
    assert settings["max_autotune"] and not settings["triton.cudagraphs"]
    assert parse_options(mode="reduce-overhead").inductor == {"triton.cudagraphs": True}


def test_inductor_options_hold_for_forward_and_backward_and_no_longer():
    config, seen = torch._inductor.config, []
    before = config.get_config_copy()
    watch = {"post_grad_custom_pre_pass": lambda graph: seen.append(config.epilogue_fusion)}
    fp8(mlp(16, 16, bias=False), epilogue_fusion=False, **watch)(
        torch.randn(4, 16)
    ).sum().backward()
    assert seen == [False, False]
    assert config.get_config_copy() == before


def test_a_joint_pass_of_the_users_still_runs(no_codegen):
    seen = []
    with (
        torch._inductor.config.patch(joint_custom_pre_pass=seen.append),
        fp8_compile.capture() as report,
    ):
        fp8(mlp(16, 16).bfloat16())(randn(4, 16))
    assert len(seen) == 1 and report.ops[0].rewritten


def test_a_mode_that_would_skip_the_pass_is_refused():
    with pytest.raises(Exception, match="use_joint_graph_passes"):
        torch.compile(mlp(16, 16), backend="fp8", mode="lite")(torch.randn(4, 16))
