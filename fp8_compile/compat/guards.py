"""Call a compiled function again without checking the guards on its model."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame


class Version(NamedTuple):
    """One of the compiled versions of a function `(self, /, *args, **kwargs)`."""

    code: CodeType
    guards: Any

    @classmethod
    def find(cls, function: Any, backend: Any, model: Any, kwargs: Any) -> "Version | None":
        """The version that Dynamo would run for this call, after checking all of its guards."""
        # Guards on sizes that are written in C++ pass if a part of what they read is left out.
        if eval_frame._stance.stance != "default" or dynamo_config.enable_cpp_symbolic_shape_guards:
            return None
        variables = {"self": model, "args": (), "kwargs": kwargs}
        for entry in eval_frame._debug_get_cache_entry_list(function.__code__):
            is_own = getattr(entry.backend, "compiler_fn", None) == backend
            if is_own and entry.guard_manager.check(variables):
                return cls(entry.code, entry.guard_manager)
        return None

    def trusting_model(self, function: Any) -> tuple[Callable[..., bool], Callable[..., Any]]:
        """Its guards on everything but the model, and its code. Both take the call's arguments."""
        guards = self.guards.root.clone_manager(
            lambda node: not node.get_source().startswith("L['self']")
        )
        eval_frame.skip_code(self.code)

        def accepts(model: Any, **kwargs: Any) -> bool:
            return guards.check({"self": model, "args": (), "kwargs": kwargs})

        return accepts, FunctionType(self.code, function.__globals__)
