"""Generating one stream in float32, with a model of Mamba-130M's shape and random weights, beside Transformers."""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import jax
import numpy as np
import torch
import transformers
from timing import machine, print_table, race

import funcrnn as fr

CONFIGS = {
    "mamba": {},
    "mamba2": {"num_heads": 24, "n_groups": 1, "tie_word_embeddings": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CONFIGS, default="mamba")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    shape = {"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 24, "eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(options.model, **shape, **CONFIGS[options.model])
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        model, params = fr.interop.load_model(folder)
    prompt, size = np.array([[510]]), sum(leaf.nbytes for leaf in jax.tree.leaves(params))

    def our_text(**choices: Any) -> Any:
        return fr.generate(model, params, prompt, options.tokens, key=jax.random.key(0), **choices)[0].tolist()

    def their_text(**choices: Any) -> Any:
        return theirs.generate(torch.tensor(prompt), max_new_tokens=options.tokens, **choices)[:, 1:].tolist()

    if our_text(temperature=0) != their_text(do_sample=False):
        raise SystemExit("The greedy texts differ.")
    block = torch.ones(size // 4)
    calls = {
        "funcrnn, greedy": lambda: our_text(temperature=0),
        "transformers, greedy": lambda: their_text(do_sample=False),
        "funcrnn, top_k and top_p": lambda: our_text(top_k=50, top_p=0.9),
        "transformers, top_k and top_p": lambda: their_text(do_sample=True, top_k=50, top_p=0.9),
    }
    times = race({**calls, "read": block.sum}, rounds=2)
    read = times.pop("read")
    rows = [(name, ms / options.tokens, f"{read * options.tokens / ms:.0%}") for name, ms in times.items()]
    print_table(f"{options.model}, {size / 1e6:.0f} MB; {machine()}", ["", "ms a token", "share of bandwidth"], rows)
    print(f"\nSumming as many bytes takes {read:.3g} ms: {size / read / 1e6:.3g} GB/s.")


if __name__ == "__main__":
    main()
