"""The GRU and the full-peephole LSTM of the NERV speech toolkit, built from small layers."""

import jax.numpy as jnp

import funcrnn as fr


def gru_graph(size: int) -> fr.Layer:
    layers = {
        "r": fr.gate(size),
        "z": fr.gate(size),
        "rh": fr.elem_mul(),
        "a": fr.affine(size),
        "n": fr.tanh(),
        "zh": fr.elem_mul(),
        "zn": fr.elem_mul(),
        "h": fr.combiner([1, -1, 1]),
    }
    wires = """
        x, h[t-1] -> r, z
        r, h[t-1] -> rh
        x, rh -> a -> n
        z, h[t-1] -> zh
        z, n -> zn
        h[t-1], zh, zn -> h
    """
    return fr.graph(layers, wires, outputs="h")


def lstm_graph(size: int) -> fr.Layer:
    layers = {
        "i": fr.gate(size),
        "f": fr.gate(size),
        "a": fr.affine(size),
        "g": fr.tanh(),
        "fc": fr.elem_mul(),
        "ig": fr.elem_mul(),
        "c": fr.combiner([1, 1]),
        "o": fr.gate(size),
        "s": fr.tanh(),
        "h": fr.elem_mul(),
    }
    wires = """
        x, h[t-1], c[t-1] -> i, f
        x, h[t-1] -> a -> g
        f, c[t-1] -> fc
        i, g -> ig
        fc, ig -> c -> s
        x, h[t-1], c -> o
        o, s -> h
    """
    return fr.graph(layers, wires, outputs="h")


def gru_graph_params(params: dict) -> dict:
    """From those of `fr.gru(reset="before")`. NERV's z weights the candidate, so its block is negated."""
    blocks = _blocks(params, "rza")
    return blocks | {"z": {name: -array for name, array in blocks["z"].items()}}


def lstm_graph_params(params: dict) -> dict:
    """From those of `fr.lstm(peephole="full")`."""
    blocks = _blocks(params, "ifao")
    for node, p in zip("ifo", jnp.split(params["p"], 3, -1), strict=True):
        blocks[node]["w_2"] = p
    return blocks


def _blocks(params: dict, nodes: str) -> dict:
    w, u, b = (jnp.split(params[name], len(nodes), -1) for name in "wub")
    return {node: {"w_0": w[k], "w_1": u[k], "b": b[k]} for k, node in enumerate(nodes)}
