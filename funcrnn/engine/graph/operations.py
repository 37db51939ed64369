"""The sets of primitives that the engine's analyses go by. They come from the table in `decompositions/table.py`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from funcrnn.decompositions.table import PRIMITIVES, Family, names_in

PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr"})
REMAT_CALLS = frozenset({"remat2", "checkpoint", "remat"})
# These carry derivative rules, so they are opened only once no more derivatives can be taken.
ALL_CALLS = PLAIN_CALLS | REMAT_CALLS | {"custom_jvp_call", "custom_vjp_call", "call_hi_primitive"}
CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})

IDENTITIES = names_in(Family.IDENTITY)
REARRANGING = names_in(Family.REARRANGING)
TRANSCENDENTAL = names_in(Family.FUNCTION)
ARITHMETIC = names_in(Family.ARITHMETIC, Family.FUNCTION)
DISCONTINUOUS = names_in(Family.JUMPING)
ELEMENTWISE = IDENTITIES | ARITHMETIC | DISCONTINUOUS | names_in(Family.CHOOSING)
FUSIBLE = ELEMENTWISE | REARRANGING
REDUCTIONS = names_in(Family.REDUCTION)
INDEXING = names_in(Family.INDEXING)
FACTORISATIONS = names_in(Family.FACTORISATION)
EXACT = (FUSIBLE | REDUCTIONS | INDEXING) - ARITHMETIC - {"reduce_sum", "scatter-add"}
"""The same operands give the same bits, whoever computes it."""

_PLACEMENT = ("sharding", "out_sharding")


def full_name(primitive: str, params: Mapping[str, Any]) -> str:
    """The primitive's name, and after it any parameter that is set and is not in the table.

    Rules and analyses go by this name, so none mistakes `scatter[update_jaxpr]`, which is `.at[].apply`, for `scatter`.
    """
    if primitive not in PRIMITIVES:
        return primitive
    known = (*PRIMITIVES[primitive].parameters, *_PLACEMENT)
    unknown = [name for name, value in params.items() if value is not None and name not in known]
    return f"{primitive}[{', '.join(unknown)}]" if unknown else primitive
