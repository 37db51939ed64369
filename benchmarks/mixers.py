"""Training one mixing layer: its outputs, and the gradients of its parameters and inputs.

Transformers' Mamba takes minutes. `--peers scan chunked` leaves Transformers out.
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
from typing import Any

import jax
from timing import Call, jax_call, machine, normal, print_table, race, random_params

import funcrnn as fr

LAYERS = ("mamba", "mamba2", "gated_delta_net", "gla", "mlstm", "rg_lru")
PEERS = ("scan", "chunked", "transformers")


def transformers_module(layer: Any) -> tuple[Any, Any] | None:
    """Their layer of the same shape, and a function that runs it. They have no GLA."""
    import torch
    from transformers import AutoConfig
    from transformers.models.mamba.modeling_mamba import MambaMixer
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet
    from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRecurrentBlock
    from transformers.models.xlstm.modeling_xlstm import xLSTMLayer

    def config(kind: str, **settings: Any) -> Any:
        return AutoConfig.for_model(kind, hidden_size=layer.size, **settings)

    match layer.kind:
        case "mamba":
            return MambaMixer(config("mamba"), 0), lambda module, xs: module(xs)
        case "mamba2":  # their default chunk, 256, is slower on a CPU
            settings = config("mamba2", num_heads=layer.size // 32, n_groups=1, chunk_size=64)
            return Mamba2Mixer(settings, 0), lambda module, xs: module(xs)
        case "gated_delta_net":
            H, K, V = layer.memory_shape
            sizes = {"num_key_heads": H, "num_value_heads": H, "key_head_dim": K, "value_head_dim": V}
            settings = config("qwen3_next", **{f"linear_{name}": size for name, size in sizes.items()})
            return Qwen3NextGatedDeltaNet(settings, 0), lambda module, xs: module(xs)
        case "mlstm":
            settings = config("xlstm", num_heads=layer.heads, weight_mode="fused", mode="train")
            return xLSTMLayer(settings), lambda module, xs: module(xs)[0]
        case "rg_lru":
            module = RecurrentGemmaRecurrentBlock(config("recurrent_gemma", num_attention_heads=16), 0)
            for weight in module.rg_lru.parameters():
                torch.nn.init.normal_(weight, std=0.1)
            return module, lambda module, xs: module(xs, torch.arange(xs.shape[1])[None], None, use_cache=False)[0]
    return None


def transformers_call(layer: Any, inputs: Any) -> dict[str, Call]:
    import torch

    if (found := transformers_module(layer)) is None:
        return {}
    (module, run), xs = found, torch.tensor(inputs, requires_grad=True)
    d_outputs = torch.randn_like(xs)
    return {"transformers": lambda: torch.autograd.grad(run(module, xs), [xs, *module.parameters()], d_outputs)}


def on_a_plain_scan(layer: Any) -> Any:
    """The layer as one would write it in JAX: only its rule is in the `lax.scan`, and the rest runs for all steps."""

    class Scanned(type(layer)):
        def chunked(self, _: Any, memory: Any, *inputs: Any, **constants: Any) -> Any:
            by_time = [a.swapaxes(0, 1) for a in inputs]
            memory, ys = jax.lax.scan(lambda memory, x: self.rule(memory, *x, **constants)[::-1], memory, by_time)
            return ys.swapaxes(0, 1), memory

    return Scanned(layer.size, parallel=True)


def contenders(layer: Any, xs: Any, peers: list[str]) -> dict[str, Call]:
    params = random_params(layer.init, xs)

    def call(layer: Any) -> Call:
        return jax_call(lambda params, xs: fr.unroll(layer, params, xs)[0], params, xs, training=True)

    calls = {"funcrnn": call(layer)}
    if "scan" in peers:
        calls["scan"] = call(on_a_plain_scan(layer))
    if "chunked" in peers:
        calls["chunked"] = call(dataclasses.replace(layer, parallel=True))
    return calls | (transformers_call(layer, xs) if "transformers" in peers else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--shape", default="4,512,256", help="B,T,width")
    options, rows = parser.parse_args(), []
    xs = normal(*map(int, options.shape.split(",")))
    for name in options.layers:
        calls = contenders(getattr(fr, name)(xs.shape[-1]), xs, options.peers)
        times = race(calls, seconds=1, always=["funcrnn"])
        ours = times.pop("funcrnn")
        rows.append((name, ours, *map(times.get, options.peers), min(times.values(), default=ours) / ours))
    headers = ["layer", "funcrnn", *options.peers, "fastest peer / funcrnn"]
    print_table(f"Training, ms; B, T, width = {options.shape}; {machine()}", headers, rows)
    print(f"\ngeometric mean: {statistics.geometric_mean(row[-1] for row in rows):.2f}")


if __name__ == "__main__":
    main()
