"""The loop as a JAX primitive, with one file for each transformation's rule.

`loop_p` runs a loop on the path that suits the platform. Its derivative is a loop that stores residuals, followed by
`tangent_p`, which is linear in the tangents. That evaluates as the forward-mode derivative, and transposes to the
backward loop. So reverse mode gets a backward pass of our own, without `jax.custom_vjp` ruling out forward mode.

Import this package on first use only: `jax.extend` is slow to import.
"""

from funcrnn.engine.primitive import batching, dead_code, jvp, staging, transpose
from funcrnn.engine.primitive.loop import loop_p

__all__ = ["batching", "dead_code", "jvp", "loop_p", "staging", "transpose"]
