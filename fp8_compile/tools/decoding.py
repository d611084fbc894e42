"""The decoding steps of one call of `generate`.

Before each step, Dynamo checks thousands of facts about the model. With FP8 weights that takes the
host longer than the step takes the GPU. Nothing can change the model between two steps unless the
user's own code runs there, so those facts are checked only until the steps repeat. The facts about
the step's inputs and its cache are checked in every step.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fp8_compile.compat import dynamo
from fp8_compile.compat.guards import Version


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


def runs_only_transformers(variables: Mapping[str, Any]) -> bool:
    """Whether these are the variables of a loop of `generate` that calls no code of the user's."""
    try:
        between = [*variables["logits_processor"], *variables["stopping_criteria"]]
    except KeyError:
        return False
    between += filter(None, [variables.get("streamer")])
    return all(type(x).__module__.startswith("transformers.") for x in between)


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
