"""The cases that run each kernel, with each launch config of a card, against its reference.

An `fp8` op that is called eagerly is its own reference. The sizes are not multiples of any tile.
"""

from fp8_compile.check.cases import attention, embedding, experts, head, linear
from fp8_compile.check.cases.common import Case
from fp8_compile.config.devices import Device

FAMILIES = (linear, experts, head, attention, embedding)


def all_cases(facts: Device, thorough: bool = True) -> dict[str, Case]:
    """The cases that a card has kernels for, by name.

    Without `thorough`, each tile runs only with the types and scales that use the most memory.
    """
    return {name: case for family in FAMILIES for name, case in family.cases(facts, thorough)}
