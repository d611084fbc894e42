"""The decoding steps of one call of `generate`.

Before each step, Dynamo checks thousands of facts about the model. With FP8 weights that is about
half of the host's time for a step. Nothing can change the model between two steps unless the user's
own code runs there, so those facts are checked only until the steps repeat. The facts about the
step's inputs and its cache are checked in every step.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from fp8_compile.compat import dynamo
from fp8_compile.compat.guards import Version

_VARIABLES = {"self", "logits_processor", "stopping_criteria", "streamer"}
# Those of the model that `generate` calls between two steps.
_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class Step(NamedTuple):
    function: Callable[..., Any]
    backend: Any
    # `function`, compiled.
    compiled: Callable[..., Any]
    # `run_as_it_is`, compiled. That tells CUDA graphs that a new step has begun.
    as_it_is: Callable[..., Any]


def run_as_it_is(code: Callable[..., Any], model: Any, kwargs: dict[str, Any]) -> Any:
    return code(model, **kwargs)


dynamo.never_compile_alone(run_as_it_is)


def runs_only_transformers(loop: FrameType) -> bool:
    """Whether this frame is a loop of `generate` that calls none of the user's code."""
    variables = loop.f_locals
    if not (_is_theirs(loop.f_globals["__name__"]) and variables.keys() >= _VARIABLES):
        return False
    helpers = [*variables["logits_processor"], *variables["stopping_criteria"]]
    helpers += filter(None, [variables["streamer"]])
    # One of their processors may hold a function of the user's, as for `prefix_allowed_tokens_fn`.
    held = [x for own in helpers for x in getattr(own, "__dict__", {}).values() if callable(x)]
    methods = [getattr(variables["self"], name) for name in _METHODS]
    return all(_is_theirs(getattr(x, "__module__", None)) for x in (*helpers, *held, *methods))


def _is_theirs(module: str | None) -> bool:
    return str(module).startswith(("transformers.", "peft."))


class Steps:
    """Once two steps in a row have run the same code, that code leaves the model as it needs it."""

    def __init__(self, step: Step, model: Any) -> None:
        self.step, self.model = step, model
        self.last: Version | None = None
        self.trusted: tuple[Callable[..., bool], Callable[..., Any]] | None = None

    def __call__(self, **kwargs: Any) -> Any:
        step, model = self.step, self.model
        if self.trusted:
            accepts, code = self.trusted
            if accepts(model, **kwargs):
                return step.as_it_is(code, model, kwargs)
            self.trusted = self.last = None
        version = Version.find(step.function, step.backend, model, kwargs)
        if version and self.last and version.code is self.last.code:
            self.trusted = version.trusting_model(step.function)
        self.last = version
        return step.compiled(model, **kwargs)
