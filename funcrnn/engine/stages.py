"""Shows the way of each loop through the compiler, as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from funcrnn.engine.graph.jaxprs import graph_of, with_inner_nodes
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.on_cpu import CpuLoop
from funcrnn.engine.passes.pipeline import Plan
from funcrnn.engine.program.text import text_of


def stages_of(function: Callable[..., Any], *arguments: Any) -> list[dict[str, str]]:
    """The stages of each loop of ours in `function(*arguments)`.

    Those are its "graph", its "program", the program after each pass of `passes/pipeline.py`, and its "source". A loop
    that is tried in parallel in time also has the program of its "chunks". Nothing is compiled or run.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def total(xs):
    ...     return fr.scan(lambda c, x: (c + x, None), jnp.zeros(()), xs, backend="fused")[0]
    >>> print(stages_of(total, jnp.ones(5))[0]["graph"])
    step(v0: float32[], v1: float32[])
      v2: float32[] = add(v0, v1)
      return v2
    """
    nodes = with_inner_nodes(graph_of(jax.make_jaxpr(function)(*arguments)).nodes)
    return [_stages(node.params["loop"]) for node in nodes if node.name == "funcrnn_loop"]


def _stages(loop: Loop) -> dict[str, str]:
    passes: dict[str, str] = {}

    def watch(name: str, plan: Plan) -> None:
        passes[name] = text_of(plan.tiling.program, plan.tiling.setup)

    planned = CpuLoop(loop, watch)
    planned.compiled.generate()
    texts = {"graph": text_of_graph(planned.lowering.loop.body), "program": text_of(planned.lowering.program)}
    texts |= {**passes, "source": planned.compiled.source.text}
    if planned.in_time:
        texts["chunks"] = text_of(planned.in_time.stages.chunks)
    return texts


def text_of_graph(graph: StepGraph) -> str:
    names: dict[Var, str] = {}

    def name(var: Var) -> str:
        if var.constant is not None:
            return str(var.constant) if not var.shape else f"constant{list(var.shape)}"
        return names.setdefault(var, f"v{len(names)}")

    def declared(variables: tuple[Var, ...]) -> str:
        return ", ".join(f"{name(var)}: {var.dtype.name}{list(var.shape)}" for var in variables)

    lines = [f"step({declared(graph.inputs)})"]
    for node in graph.nodes:
        lines.append(f"  {declared(node.outputs)} = {node.name}({', '.join(map(name, node.inputs))})")
    return "\n".join([*lines, f"  return {', '.join(map(name, graph.outputs))}"])
