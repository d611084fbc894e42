"""Find the stacks of blocks in a model, so that equal blocks can share one compile."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict)


class Stacks:
    """`blocks` are the members of the models' stacks, and `holders` the modules around them.

    Both hold the `id`s of modules.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.blocks: set[int] = set()
        self.holders: set[int] = set()
        self._equals: dict[Hashable, list[nn.Module]] = defaultdict(list)
        for model in models:
            self._visit(model, in_block=False)

    def _visit(self, module: nn.Module, in_block: bool) -> bool:
        """Whether `module` holds a stack."""
        members = _members(module, in_block)
        self.blocks.update(map(id, members))
        for member in members:
            self._equals[structure(member)].append(member)
        inner = [self._visit(x, in_block or id(x) in self.blocks) for x in module.children()]
        if members or any(inner):
            self.holders.add(id(module))
        return id(module) in self.holders

    def varying_integers(self) -> set[str]:
        """The integer attributes, such as `layer_idx`, in which equal blocks differ."""
        names = set()
        for blocks in self._equals.values():
            values = Counter((path, name) for path, name, _ in {*_integers(blocks)})
            names |= {name for (_, name), count in values.items() if count > 1}
        return {name for name in names if name.isidentifier()}


def _members(module: nn.Module, in_block: bool) -> list[nn.Module]:
    """The children of `module` that are blocks.

    A lone linear is none, since it gains more in one graph with its neighbours. Inside a block,
    only a list of equal modules is another stack: equal attributes there are its projections.
    """
    children = [x for x in module.children() if _is_composite(x) and not isinstance(x, _LISTS)]
    if isinstance(module, _LISTS) and not in_block:
        return children
    if in_block and not isinstance(module, (*_LISTS, nn.Sequential)):
        return []
    counts = Counter(map(structure, children))
    return children if any(count > 1 for count in counts.values()) else []


def _is_composite(module: nn.Module) -> bool:
    return any(map(has_matrix, module.children()))


def has_matrix(module: nn.Module) -> bool:
    """Whether it holds a weight that a linear, an expert or a look-up could read."""
    parts = (part for part in module.modules() if not hasattr(part, "kernel_size"))
    return any(x.dim() >= 2 for part in parts for x in part.parameters(recurse=False))


def structure(module: nn.Module) -> Hashable:
    """Equal for modules of one class whose parameters have the same names and shapes."""
    shapes = tuple((name, tuple(x.shape)) for name, x in module.named_parameters())
    return type(module).__qualname__, shapes


def _integers(blocks: list[nn.Module]) -> Iterator[tuple[str, str, int]]:
    for block in blocks:
        for path, part in block.named_modules():
            yield from ((path, name, x) for name, x in vars(part).items() if type(x) is int)
