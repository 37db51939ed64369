"""The whole training step of `funcrnn train`, with its default flags, against the same model in PyTorch.

    python benchmarks/training_step.py [TEXT] [--cell lstm] [--rounds 9]

A step is: cut a batch, embedding, recurrent layer, affine, cross-entropy, backward, clipping and RMSProp. funcrnn's are
timed inside `fit`, with its bookkeeping. PyTorch takes a turn at each of `fit`'s reports, from the same first weights
on the same batches, and the run fails if the loss curves differ. A time is the median of the rounds after the first.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import funcrnn as fr
from funcrnn.cli import language_model
from funcrnn.cli.text import read_text

STEPS_A_ROUND = 20
RATE, DECAY = 2e-3, 0.95
PAUSE = 0.2  # for one framework's idle threads to stop spinning before the other starts


def torch_model(params: Any, cell: str) -> torch.nn.ModuleList:
    embedding, recurrent, head = (
        {name: torch.tensor(np.array(value)) for name, value in params[layer].items()}
        for layer in ("embedding_0", f"{cell}_0", "affine_0")
    )
    rnn = getattr(torch.nn, cell.upper())(len(recurrent["w"]), len(recurrent["u"]), batch_first=True)
    second_bias = torch.zeros_like(recurrent["b"])
    if cell == "gru":
        second_bias[-rnn.hidden_size :] = recurrent["b_hn"]
    weights = (recurrent["w"].T, recurrent["u"].T, recurrent["b"], second_bias)
    rnn.load_state_dict(dict(zip(rnn.state_dict(), weights, strict=True)))
    linear = torch.nn.Linear(*head["w"].shape)
    linear.load_state_dict({"weight": head["w"].T, "bias": head["b"]})
    return torch.nn.ModuleList([torch.nn.Embedding.from_pretrained(embedding["w"], freeze=False), rnn, linear])


def torch_steps(model: torch.nn.ModuleList, batches: Any) -> Iterator[float]:
    embedding, rnn, linear = model
    optimizer, state = torch.optim.RMSprop(model.parameters(), lr=RATE, alpha=DECAY), None
    for batch in batches:
        inputs, targets = (torch.from_numpy(tokens).long() for tokens in batch.data)
        outputs, state = rnn(embedding(inputs), state)
        loss = torch.nn.functional.cross_entropy(linear(outputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        state = tuple(part.detach() for part in state) if isinstance(state, tuple) else state.detach()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="../shared/data/tiny_shakespeare.txt")
    parser.add_argument("--cell", choices=("lstm", "gru"), default="lstm")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    text, recipe = read_text(options.text), language_model.Recipe(cell=options.cell)
    model, (batches, _) = recipe.model(len(text.alphabet)), language_model.split(text, recipe)
    if (steps := (options.rounds + 1) * STEPS_A_ROUND) >= len(batches):
        sys.exit(f"{options.rounds} rounds need more than {steps} batches; the text has {len(batches)}.")
    params, state = language_model.start(model, recipe)
    theirs, their_losses = torch_steps(torch_model(params, options.cell), batches), []
    seconds, started = {"funcrnn": [], "PyTorch": []}, time.perf_counter()

    def take_turns(*_: Any) -> None:
        nonlocal started
        seconds["funcrnn"].append(time.perf_counter() - started)
        time.sleep(PAUSE)
        started = time.perf_counter()
        their_losses.extend(next(theirs) for _ in range(STEPS_A_ROUND))
        seconds["PyTorch"].append(time.perf_counter() - started)
        time.sleep(PAUSE)
        started = time.perf_counter()

    loss, optimizer = functools.partial(language_model.loss, model), fr.rmsprop(RATE, decay=DECAY, dialect="torch")
    turns = {"callback": take_turns, "report_every": STEPS_A_ROUND, "progress": False}
    _, history = fr.fit(loss, params, optimizer, batches, steps=steps, state=state, clip=1.0, **turns)

    losses = {"funcrnn": history.training["loss"], "PyTorch": their_losses}
    times = {name: 1000 * statistics.median(rounds[1:]) / STEPS_A_ROUND for name, rounds in seconds.items()}
    print(language_model.explain(text, recipe))
    for name, curve in losses.items():
        print(f"{name:8} {times[name]:6.1f} ms a step   loss {curve[0]:.4f} to {curve[-1]:.4f}")
    print(f"funcrnn is {times['PyTorch'] / times['funcrnn']:.2f} times as fast, with {torch.get_num_threads()} threads")
    # PyTorch trains two biases where we have one, so only the first loss is the same to rounding.
    if abs(losses["funcrnn"][0] - their_losses[0]) > 1e-4 or abs(losses["funcrnn"][-1] - their_losses[-1]) > 0.1:
        sys.exit("The loss curves differ, so the two did not do the same work.")


if __name__ == "__main__":
    main()
