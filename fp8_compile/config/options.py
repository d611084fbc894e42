"""The `options` of `torch.compile`, checked and split into ours and Inductor's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fp8_compile.compat.inductor import inductor_config, list_mode_options
from fp8_compile.config.errors import check_bool, nearest, unknown
from fp8_compile.config.recipes import RECIPES, Recipe, parse_recipe
from fp8_compile.config.row_formats import FORMATS

KEYS = (
    "recipe",
    "include",
    "exclude",
    "overrides",
    "quantize_head",
    "attention",
    "embedding",
    "force",
    "cache_weights",
    "mode",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    recipe: Recipe | None = RECIPES["rowwise"]
    # Whether the user gave a recipe. If not, quantized weights follow their own scheme.
    has_recipe: bool = False
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Recipe | None], ...] = ()
    quantize_head: bool | Literal["auto", "plain"] = "auto"
    attention: bool = False
    # Glob to table format. One format for all tables is under the glob "*".
    embedding: tuple[tuple[str, str | None], ...] = ()
    force: bool = False
    cache_weights: bool | Literal["auto"] = "auto"
    # Left out of the repr, which goes into our cache key: Inductor hashes its own settings.
    inductor: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def quantizes(self) -> bool:
        return self.recipe is not None or any(recipe for _, recipe in self.overrides)

    def relative_to(self, child: str) -> "Options":
        """With the patterns that go through a wrapper's `child` starting inside it."""

        def inside(glob: str) -> str:
            return "*" if glob == child else glob.removeprefix(f"{child}.")

        return replace(
            self,
            include=self.include and tuple(map(inside, self.include)),
            exclude=tuple(map(inside, self.exclude)),
            overrides=tuple((inside(glob), recipe) for glob, recipe in self.overrides),
            embedding=tuple((inside(glob), format) for glob, format in self.embedding),
        )


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if options is None:
        options = {}
    if not isinstance(options, Mapping):
        raise ValueError(f"options must be a dict, as in {{'recipe': 'rowwise'}}, not {options!r}.")
    inductor = _mode_settings(options.get("mode", mode))
    inductor.update(_inductor_setting(*item) for item in options.items() if item[0] not in KEYS)
    return Options(
        recipe=parse_recipe(options.get("recipe", "rowwise")),
        has_recipe="recipe" in options,
        include=_globs("include", options.get("include")),
        exclude=_globs("exclude", options.get("exclude")) or (),
        overrides=_overrides(options.get("overrides")),
        quantize_head=_bool_or_word("quantize_head", options, ("auto", "plain")),
        attention=check_bool("attention", options.get("attention", False)),
        embedding=_embedding(options.get("embedding")),
        force=check_bool("force", options.get("force", False)),
        cache_weights=_bool_or_word("cache_weights", options, ("auto",)),
        inductor=inductor,
    )


def _embedding(given: object) -> tuple[tuple[str, str | None], ...]:
    if given is None:
        return ()
    by_glob = {"*": given} if isinstance(given, str) else given
    if not isinstance(by_glob, Mapping) or not all(isinstance(glob, str) for glob in by_glob):
        raise ValueError(
            f"embedding takes one of {list(FORMATS)}, or a dict from glob to one as in "
            f"{{'tables.*': 'int4'}}, not {given!r}."
        )
    _check_not_blank("embedding", by_glob)
    for format in by_glob.values():
        if format is not None and not (isinstance(format, str) and format.lower() in FORMATS):
            raise unknown("embedding format", format, FORMATS)
    return tuple((glob, format and format.lower()) for glob, format in by_glob.items())


def _bool_or_word(key: str, options: Mapping[str, Any], words: tuple[str, ...]) -> Any:
    given = options.get(key, "auto")
    if not isinstance(given, bool) and given not in words:
        raise ValueError(
            f"{key} must be {', '.join(map(repr, words))}, True or False, not {given!r}."
            f"{nearest(given, words)}"
        )
    return given


def _globs(key: str, given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    globs = [given] if isinstance(given, str) else given
    if not isinstance(globs, list | tuple | set | frozenset) or not all(
        isinstance(glob, str) for glob in globs
    ):
        raise ValueError(
            f"{key} takes a glob or a list of globs over module names, each a string such as "
            f"'layers.0' or '*.mlp', not {given!r}."
        )
    _check_not_blank(key, globs)
    return tuple(sorted(globs))


def _check_not_blank(key: str, globs: Iterable[str]) -> None:
    """An unset variable gives such a glob, and it would cover the whole model."""
    if any(not glob.strip() for glob in globs):
        raise ValueError(
            f"{key} has an empty pattern. Leave it out to name no module, or use '*' for all."
        )


def _overrides(given: object) -> tuple[tuple[str, Recipe | None], ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping) or not all(isinstance(glob, str) for glob in given):
        raise ValueError(
            f"overrides takes a dict from glob to recipe, as in {{'*.mlp': 'tensorwise'}}, "
            f"not {given!r}."
        )
    _check_not_blank("overrides", given)
    return tuple((glob, parse_recipe(recipe)) for glob, recipe in given.items())


def _mode_settings(mode: object) -> dict[str, Any]:
    modes = list_mode_options()
    if mode is None:
        return {}
    if not isinstance(mode, str) or mode not in modes:
        raise unknown("mode", mode, modes)
    return dict(modes[mode])


def _inductor_setting(key: object, value: object) -> tuple[str, Any]:
    defaults = inductor_config.get_config_copy()
    name = str(key).replace("-", "_")
    if name not in defaults:
        raise ValueError(
            f"Unknown option {key!r}.{nearest(key, KEYS) or nearest(key, defaults)} "
            f"Use one of {list(KEYS)} or an option of Inductor."
        )
    kind = inductor_config.get_type(name)  # type: ignore[attr-defined]
    if kind in (bool, int, str) and not isinstance(value, kind):
        raise ValueError(f"Inductor's option {key!r} takes a {kind.__name__}, not {value!r}.")
    return name, value
