"""`MambaForCausalLM` and `Mamba2ForCausalLM`. Settings that the config leaves out have Transformers' defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from funcrnn.cells.mixers.mamba import Mamba
from funcrnn.cells.mixers.mamba2 import Mamba2
from funcrnn.cells.mixers.mixer import Mixer
from funcrnn.compose.residual import residual
from funcrnn.compose.tied import TiedStack
from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, check_count
from funcrnn.interop.network.parts import Part, dense, parameters, stacked
from funcrnn.interop.network.recurrence import expect_shape
from funcrnn.layers.checks import check_sizes
from funcrnn.layers.embedding import Embedding
from funcrnn.layers.normalize import RMSNorm

_SHARED_DEFAULTS = {
    "expand": 2,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "layer_norm_epsilon": 1e-5,
    "hidden_act": "silu",
    "time_step_rank": "auto",
    "time_step_limit": (0, math.inf),
}
_DEFAULTS = {
    "mamba": {"hidden_size": 768, "state_size": 16, "num_hidden_layers": 32},
    "mamba2": {"hidden_size": 4096, "state_size": 128, "num_hidden_layers": 64, "head_dim": 64, "n_groups": 8},
}
_MIXER_NAMES = {
    "w": "in_proj.weight",
    "b": "in_proj.bias",
    "conv": "conv1d.weight",
    "b_conv": "conv1d.bias",
    "w_x": "x_proj.weight",
    "w_dt": "dt_proj.weight",
    "b_dt": "dt_proj.bias",
    "a_log": "A_log",
    "d": "D",
    "gain": "norm.weight",
    "w_out": "out_proj.weight",
    "b_out": "out_proj.bias",
}
_TABLE, _HEAD = "backbone.embeddings.weight", "lm_head.weight"


def language_model(config: dict[str, Any], tensors: Mapping[str, LazyArray]) -> Part:
    """From token ids to logits. Members have Transformers' names, as in `layers_0/mixer`."""
    config = _with_defaults(config)
    try:
        mixer, norm = _mixer(config), RMSNorm(epsilon=config["layer_norm_epsilon"])
        depth = range(config["num_hidden_layers"])
    except (TypeError, ValueError) as error:
        raise Refusal(f"its config.json has a setting that cannot be used: {error}") from error
    check_count(len(depth), "layers")
    unread = {name.replace("backbone.embedding.", "backbone.embeddings."): array for name, array in tensors.items()}
    if _TABLE not in unread and _HEAD in unread and config.get("tie_word_embeddings", True):
        unread[_TABLE] = unread.pop(_HEAD)

    def take(name: str, *shape: int | str) -> np.ndarray:
        if name not in unread:
            raise Refusal(f"its config calls for the tensor {name!r}, which is missing; save the whole `ForCausalLM`")
        array = unread.pop(name)()
        expect_shape(name, array, *shape)
        return array

    def norm_at(prefix: str) -> Part:
        return norm, parameters(w=take(f"{prefix}.weight", mixer.size))

    table = take(_TABLE, "vocabulary", mixer.size)
    parts: dict[str, Part] = {"embeddings": (Embedding(*table.shape), parameters(w=table))}
    for index in depth:
        prefix = f"backbone.layers.{index}"
        own = {"norm": norm_at(f"{prefix}.norm"), "mixer": (mixer, _mixer_params(mixer, take, f"{prefix}.mixer"))}
        block, params = stacked(own)
        parts[f"layers_{index}"] = residual(block), params
    parts["norm_f"] = norm_at("backbone.norm_f")
    may_tie = config.get("tie_word_embeddings", _HEAD not in unread or config["model_type"] == "mamba")
    head = table if may_tie and _HEAD not in unread else take(_HEAD, *table.shape)
    if unread:
        raise Refusal(f"it has tensors that its config does not call for, such as {min(unread)!r}")
    if may_tie and (head is table or np.array_equal(head, table)):
        model, params = stacked(parts)
        return TiedStack(vars(model)["members"]), params
    return stacked(parts | {"lm_head": dense(mixer.size, head.T)})


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    kind = config.get("model_type")
    if kind is None and "d_model" in config:
        raise Refusal("it is in the layout of the mamba_ssm package; take the Transformers version, named `...-hf`")
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise Refusal(f"its model_type is {kind!r}; of Transformers' models, only 'mamba' and 'mamba2' can be read")
    config = _SHARED_DEFAULTS | _DEFAULTS[kind] | config
    if config["hidden_act"] not in ("silu", "swish"):
        raise Refusal(f"its hidden_act is {config['hidden_act']!r}; only 'silu' can be read")
    if config.get("quantization_config"):
        raise Refusal("it is quantised; save the model in 16 bits or more")
    return config


def _mixer(config: dict[str, Any]) -> Mixer:
    size, shared = config["hidden_size"], {"state_size": config["state_size"], "expand": config["expand"]}
    shared |= {"kernel": config["conv_kernel"], "bias": config["use_bias"], "conv_bias": config["use_conv_bias"]}
    if config["model_type"] == "mamba":
        shared |= _channels(size, config.get("intermediate_size") or int(config["expand"] * size))
        return Mamba(size, rank=None if config["time_step_rank"] == "auto" else config["time_step_rank"], **shared)
    # Transformers 5 writes infinity as {"__float__": "Infinity"}.
    limit = [
        float(bound.get("__float__", "") if isinstance(bound, dict) else bound) for bound in config["time_step_limit"]
    ]
    shared |= {"dt_limit": None if limit == [0, math.inf] else limit, "epsilon": config["layer_norm_epsilon"]}
    return Mamba2(size, head_size=config["head_dim"], groups=config["n_groups"], **shared)


def _channels(size: int, channels: int) -> dict[str, int]:
    """Transformers goes by `intermediate_size`, whatever `expand` says."""
    check_sizes(Mamba(size), intermediate_size=channels)
    return {"expand": 2, "inner_size": channels} if channels % size else {"expand": channels // size}


def _mixer_params(mixer: Mixer, take: Any, prefix: str) -> Any:
    names = _MIXER_NAMES | ({"b_dt": "dt_bias"} if isinstance(mixer, Mamba2) else {})

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == "conv":
            return take(f"{prefix}.{names[name]}", shape[1], 1, shape[0])[:, 0].T
        is_matrix = name.startswith("w")
        array = take(f"{prefix}.{names[name]}", *(shape[::-1] if is_matrix else shape))
        return array.T if is_matrix else array

    return parameters(**{name: read(name, own.shape) for name, own in mixer.layout(mixer.size).items()})
