"""From a seed to a case: a step as source, the shapes of its arrays, and the options that it runs under."""

import dataclasses
import math
import random
import re

import jax

from tests.engine.fuzz import templates
from tests.engine.fuzz.blanks import fill
from tests.engine.fuzz.builder import INTEGERS, LARGEST_ROW, SIZES, Builder, Value, names_in
from tests.engine.fuzz.nesting import NESTINGS
from tests.engine.fuzz.vocabulary import NAMES

FAMILIES = ("unroll", "scan")
ARGUMENTS = ("params", "state", "xs")
# A step with this line gets an input between 0 and 1. No padding, and no likely stand-in for it, is in its domain.
LOGIT = "jnp.log(x0 / (1 - x0))"
# A step with one of these has no twin in float64.
_NAMES_A_WIDTH = re.compile("float16|bitcast|nextafter|reduce_precision|random")


@dataclasses.dataclass(frozen=True)
class Options:
    """The defaults are the plainest choices, to which shrinking returns."""

    backend: str = "auto"
    steps: int = 2
    reverse: bool = False
    checkpoint: int | bool | None = None
    gradients: tuple[str, ...] = ()
    loss_of: str = "both"
    mapped: tuple[str, ...] = ()
    gradient_of_each: bool = False  # `vmap` outside the gradient
    key: str | None = None  # the kind of a PRNG key that is carried too; each step adds a draw to its outputs
    lengths: str | None = None  # their type
    mask: bool = False
    resets: bool = False
    padding: float = 0.5  # what padded inputs hold
    unused_state: float | None = None  # the first state of a row that is all padding
    time_major: bool = True
    cores: int = 1  # generated code is cut into tasks for this many
    in_time: bool = False  # parallel in time is tried however short the loop is
    as_if_large: bool = False  # it takes the paths of large steps: kernels, bands, swaps, functions
    repeatable: bool = False  # it is compiled as an adaptive solver with checkpoints is
    # `twists.py` explains these.
    ignored: str | None = None
    guarded: bool = False
    buffer: str | None = None
    forward_mode: bool = False
    axis: int = 0
    nesting: tuple[str, ...] = ()
    accelerated_first: bool = True
    as_while: bool = False
    long: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """`batch` is `(rows,)` or empty. With `by_row` the step is written for one row, and mapped over the batch."""

    family: str
    seed: int
    options: Options
    real: str
    batch: tuple[int, ...]
    by_row: bool
    params: dict[str, tuple[tuple[int, ...], float]]
    state: tuple[Value, ...]
    xs: tuple[Value, ...]
    lines: tuple[Value, ...]
    new_state: tuple[str, ...]
    ys: tuple[str, ...]

    def live_lines(self):
        needed, lines = {*self.new_state, *self.ys}, []
        for line in reversed(self.lines):
            if line.name in needed:
                needed.update(names_in(line.expression))
                lines.append(line)
        return lines[::-1]

    def source(self):
        def listed(values):
            return f"[{', '.join(map(str, values))}]"

        def typed(value):
            return f"{value.dtype}{listed((*(() if self.by_row else self.batch), *value.shape))}"

        body = [
            f"{listed(self.state)} = state  # {', '.join(map(typed, self.state))}",
            *([f"{listed(self.xs)} = x  # {', '.join(map(typed, self.xs))}"] if self.xs else []),
            *(f"{line} = {line.expression}  # {typed(line)}" for line in self.live_lines()),
            f"return {listed(self.new_state)}, {listed(self.ys)}",
        ]
        mapped = f"\n\nstep = jax.vmap(step, (None, 0, 0))  # over {self.batch[0]} rows" if self.by_row else ""
        return "\n    ".join(["def step(p, state, x):", *body]) + mapped

    def step(self, **names):
        scope = NAMES | names
        source = self.source()
        if self.real == "float64" and self.options.long:  # the twin of a case in float32
            source = source.replace("float32", "float64").replace("complex64", "complex128")
        exec(source, scope)
        return scope["step"]

    def __str__(self):
        source = self.source()
        shapes = {name: shape for name, (shape, _) in self.params.items() if f'"{name}"' in source}
        return f"# --family {self.family} --seed {self.seed}\n# {self.options}\n# p: {self.real} {shapes}\n{source}"


def generate(family, seed):
    """The case of this seed. Its step is traced once, and nothing is compiled."""
    draw, cases = random.Random(f"{family} {seed}"), []
    real = "float64" if draw.random() < (0.25 if family == "scan" else 0.12) else "float32"
    with jax.enable_x64(real == "float64"):
        jax.eval_shape(lambda: cases.append(_case(family, seed, draw, real)))
    case = cases[0]
    return dataclasses.replace(case, options=_twisted(case, random.Random(f"twists {family} {seed}")))


def _twisted(case, draw):
    """The case's options with some of the twists, which have a generator of their own."""
    options, source, twists = case.options, case.source(), {}

    def chance(probability):
        return draw.random() < probability

    if chance(0.25):
        twists["ignored"] = draw.choice(["plainly", "in a branch"])
    if chance(0.2):
        twists["buffer"] = draw.choice(["where", "cond", "switch", "ring", "table"])
    if chance(0.15) and not re.search("clip_gradient|penalised", source):
        twists["forward_mode"] = True
    if options.mapped:
        twists["axis"] = draw.choice([0, 1, -1])
    twists["in_time"] = case.seed % 3 == 0
    twists["as_if_large"] = case.seed % 3 == 1
    twists["repeatable"] = case.seed % 7 == 4
    if case.family == "unroll":
        return dataclasses.replace(options, **twists)

    # Under `vmap` JAX runs a rule that adds a term of its own once or for each member, by the order of transformations.
    is_linear, kind = not re.search("clip_gradient|penalised", source), draw.random()
    is_small = sum(value.size for value in case.live_lines()) * math.prod(case.batch) < 3000
    twists["guarded"] = not options.mapped and chance(0.1)
    if kind < 0.25 and is_linear and not options.key:
        allowed = NESTINGS.keys() - ({"custom_vjp"} if twists.get("forward_mode") else set())
        allowed -= {"while"} if options.gradients and not twists.get("forward_mode") else set()
        nesting = tuple(draw.sample(sorted(allowed), draw.randint(1, 2)))
        twists |= {"nesting": nesting, "accelerated_first": chance(0.6), "steps": 48 + options.steps, "ignored": None}
    elif kind < 0.37 and is_linear:
        twists["as_while"] = True
    elif (
        kind < 0.55 and is_small and options.gradients and case.real == "float32" and not _NAMES_A_WIDTH.search(source)
    ):
        twists |= {"long": True, "steps": draw.randint(1000, 20_000), "guarded": False}
    return dataclasses.replace(options, **twists)


def _case(family, seed, draw, real):
    general = family == "scan" or draw.random() < 0.2
    rows = draw.choice([1, 2, 3, 3, 4, 5, 8, 9, 16, 17, 33, 40, 67, 130])
    has_memory = draw.random() < 0.15
    rows = min(rows, draw.choice([5, 5, 17])) if has_memory else rows
    batch = () if family == "scan" and draw.random() < 0.4 else (rows,)
    by_row = bool(batch) and draw.random() < 0.25
    builder = Builder(
        draw, () if by_row else batch, real, SIZES[: draw.choice([3, 5, 7, 10, 10] if rows < 64 else [3, 5])]
    )
    options = _options(family, builder)
    if has_memory:
        options = dataclasses.replace(options, steps=draw.choice([3, 16, 17, 21, 35]))
    state, xs = _inputs(builder, general, 64 if has_memory else LARGEST_ROW)
    if not xs:
        options = dataclasses.replace(options, mapped=tuple(name for name in options.mapped if name != "xs"))

    groups = [*templates.COMMON, *(templates.GENERAL if general else [])]
    if builder.batch and not (options.lengths or options.mask) and draw.random() < 0.15:
        groups.append(templates.ACROSS_ROWS)
    latest = _first_lines(builder, state, xs)
    results = []
    if has_memory:
        memory, written, latest = _memory(builder, f"h{len(state)}", latest)
        results.append(latest)
    for _ in range(draw.randint(1, 5)):
        operand = latest if builder.chance(0.75) else draw.choice([*state, *xs, *results])
        results.append(latest := _operation(builder, groups, operand))
        if latest.kind in "bi" and builder.chance(0.6):  # or else gradients would mostly end here
            real_part = builder.like(builder.converted(operand, real), latest.shape, real)
            results.append(latest := builder.line(f"({builder.converted(latest, real)} + 0.3) * {real_part}"))

    def unused():
        used = names_in(" ".join(value.expression or "" for value in builder.values))
        return [value for value in results if value.name not in used]

    new_state = [_updated(builder, old, (unused() or [draw.choice(results)])[-1]) for old in state]
    ys = dict.fromkeys([*unused(), *draw.sample([*results, *new_state, *state], draw.randint(1, 2))])
    if has_memory:
        state, new_state = (*state, memory), [*new_state, written]
        ys = [y for y in ys if 4 * y.size <= memory.size] or [results[0]]
    lines = tuple(value for value in builder.values if value.expression)
    names = (tuple(map(str, values)) for values in (new_state, ys))
    return Case(family, seed, options, real, batch, by_row, builder.params, state, xs, lines, *names)


def _options(family, builder):
    draw, chance = builder.random, builder.chance

    def some(names):
        return tuple(sorted(draw.sample(names, draw.randint(1, len(names)))))

    options = Options(
        backend=draw.choice(["compiled"] * 7 + ["auto"]),
        steps=draw.choice([1, 2, 3, 3, 4, 5, 5, 7, 9]),
        reverse=chance(0.3),
        checkpoint=draw.choice([1, 2, 3, True]) if chance(0.15) else None,
        gradients=() if chance(0.25) else ARGUMENTS if chance(0.6) else some(ARGUMENTS),
        loss_of=draw.choice(["both", "both", "ys", "state"]),
        mapped=some(ARGUMENTS) if chance(0.25) else (),
        gradient_of_each=chance(0.3),
        cores=draw.choice([1, 2, 2, 3, 8]),
    )
    if family == "scan":
        return dataclasses.replace(options, key="threefry2x32" if chance(0.03) else None)
    return dataclasses.replace(
        options,
        backend=draw.choice(["fused"] * 5 + ["auto", "hoisted", "scan"]),
        mapped=(*options.mapped, "timing") if options.mapped and chance(0.5) else options.mapped,
        lengths=draw.choice(["int32", "int32", "uint8", "uint32"]) if chance(0.35) else None,
        mask=chance(0.25),
        resets=chance(0.25),
        padding=draw.choice([float("nan"), float("nan"), float("inf"), -1e30]),
        unused_state=float("nan") if chance(0.2) else None,
        time_major=chance(0.3),
    )


def _inputs(builder, general, largest):
    draw = builder.random
    others = [*INTEGERS, "bool", builder.complex, builder.complex] if general else ["bool"]

    def shape():
        return builder.shape(draw.choice([0, 0, 1, 1, 1, 2, 2, 3] if general else [0, 1, 1, 1, 1, 2, 2, 3]), largest)

    def several(letter, count):
        dtypes = [draw.choice(others) if builder.chance(0.3 if i else 0.05) else builder.real for i in range(count)]
        shapes = [usual if builder.chance(0.6) else shape() for _ in dtypes]
        return tuple(builder.input(f"{letter}{i}", shapes[i], dtypes[i]) for i in range(count))

    usual = shape()
    return several("h", draw.choice([1, 1, 2, 2, 3])), several("x", draw.choice([0, 1, 1, 1, 1, 1, 2, 2]))


def _first_lines(builder, state, xs):
    """Mostly joins the input to the state. It may also return the input alone: what follows can leave the loop."""
    h = builder.converted(state[0], builder.real)
    if state[0].kind == "f" and builder.chance(0.08):
        h = builder.line(f"penalised({h})")
    if not xs:
        return builder.line(f"{h} + {builder.param(h.shape)}")
    x = builder.converted(xs[0], builder.real)
    if xs[0].kind == "f" and builder.chance(0.3):
        x = builder.line(LOGIT)
    x = builder.resized(x, h.shape)
    if builder.chance(0.25):
        x = builder.line(f"jnp.tanh({x} * {builder.param(h.shape)})")
        return _operation(builder, [templates.OWN_EXTREMES], x) if builder.chance(0.4) else x
    return builder.line(f"{x} + {h} * {builder.param(h.shape[-1:])}")


def _memory(builder, name, source):
    """A state that is a large matrix for each row or head, its next value, and something small that is read from it."""
    draw, source = builder.random, builder.converted(source, builder.real)
    heads, (n, m) = draw.choice([(), (), (2,), (3,)]), draw.choice([(16, 16), (17, 33), (64, 5), (8, 70)])
    memory = builder.input(name, (*heads, n, m), builder.real)
    k, q, v = (
        builder.line(f"jnp.sin({builder.resized(source, (*heads, size))} + {builder.param((*heads, size))})")
        for size in (n, n, m)
    )
    outer, decay = f"{k}[..., None] * {v}[..., None, :]", builder.param(draw.choice([(), (m,), (n, m)]))
    written = builder.line(
        draw.choice(templates.MEMORIES).format(S=memory, k=k, v=v, outer=outer, n=n, decay=f"jax.nn.sigmoid({decay})")
    )
    read = builder.line(f"jnp.einsum('...n,...nm->...m', {q}, {draw.choice([memory, written, written])}) / {n}")
    return memory, written, read


def _operation(builder, groups, operand):
    (group,) = builder.random.choices(groups, [group.weight for group in groups])
    if group.needs_axis and not operand.shape:
        operand = builder.resized(operand, builder.shape(1))
    result = builder.line(fill(builder, builder.random.choice(group.templates), operand, group.per_row))
    too_large = result.size > LARGEST_ROW or len(result.shape) > 4
    return builder.resized(result, builder.shape(2)) if too_large else result


def _updated(builder, old, value):
    """The next value of a state. Real and complex states stay bounded."""
    if old.kind == "f" and builder.chance(0.08):
        return builder.random.choice([v for v in builder.values if not v.expression and v[1:3] == old[1:3]])
    new = builder.like(value, old.shape, old.dtype)
    spellings = {
        "f": [f"jnp.tanh({new} + 0.5 * {old})", f"0.6 * {old} + jnp.sin({new}) / 2", f"jnp.tanh({new})"],
        "c": [f"(0.5 + 0.4j) * {old} + {new} / (1 + jnp.abs({new} + 0.13))"],
        "i": [f"{old} + {new}", f"{old} * 3 ^ {new}", f"{new}"],
        "b": [f"{old} ^ {new}", f"{new}"],
    }
    return builder.line(builder.random.choice(spellings[old.kind]))
