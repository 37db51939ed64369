"""Keras's layers of several inputs, and what each version does with their masks."""

from __future__ import annotations

from funcrnn.interop.errors import Refusal
from funcrnn.interop.keras.whole.builder import KerasTensor
from funcrnn.interop.keras.whole.site import CallSite, as_list
from funcrnn.interop.network.masking import Fill
from funcrnn.interop.network.pointwise import Merge
from funcrnn.layers.pool import Last

_HOW = {"Add": "sum", "Subtract": "difference", "Multiply": "product", "Average": "mean"}
_HOW |= {"Maximum": "max", "Minimum": "min", "Concatenate": "concat"}
MERGES = (*_HOW, "Dot")


def merge(site: CallSite) -> KerasTensor:
    xs, rank = site.inputs, max(len(x.shape) for x in site.inputs)
    if site.kind == "Dot":
        axes = (as_list(site.config["axes"]) * 2)[:2]
        axes = [axis % (len(x.shape) + 1) for axis, x in zip(axes, xs, strict=True)]
        return site.on_tensors("dot", *axes, int(site.config.get("normalize", False)))
    if site.kind == "Concatenate" and (axis := site.axis(rank)) != rank:
        if any(x.mask for x in xs):
            raise Refusal("it joins masked sequences end to end")
        return site.on_tensors("concatenate", axis)
    if rank > 2 and any(len(x.shape) != rank for x in xs):
        raise Refusal(f"the shapes of its inputs, {[x.shape for x in xs]}, differ in rank")
    shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in xs]
    sizes = [{*each} - {1} for each in zip(*shapes, strict=True)]
    shape = [max(filter(None, each), default=None) if each else 1 for each in sizes]
    if site.kind == "Concatenate":
        shape[-1] = sum(x.width for x in xs)
    # A sequence of one step is broadcast over the others, as a value without time is.
    single = [x.has_time and x.shape[0] == 1 != shape[0] for x in xs]
    wires = [site.add(Last(), x.wire, suffix="step") if one else x.wire for x, one in zip(xs, single, strict=True)]
    mask = _mask(site)
    if not any(x.mask for x in xs) or not site.stored.version.merges_read_masks:
        return KerasTensor(site.add(Merge(_HOW[site.kind]), *wires), tuple(shape), mask)
    if site.kind in ("Maximum", "Minimum"):
        raise Refusal("it is given a mask")
    if site.kind == "Multiply":
        wires = [site.add(Fill(1), w, x.mask, suffix="ones") if x.mask else w for x, w in zip(xs, wires, strict=True)]
    wire = site.add(Merge(_HOW[site.kind]), *wires)
    wire = site.add(Fill(0), wire, mask, suffix="zeros") if mask and site.kind == "Multiply" else wire
    return KerasTensor(wire, tuple(shape), mask)


def _mask(site: CallSite) -> str | None:
    masks, any_will_do = list(dict.fromkeys(x.mask for x in site.inputs)), site.stored.version.merges_read_masks
    if (any_will_do and None in masks) or site.stored.version.merges_drop_masks:
        return None
    given = list(filter(None, masks))
    if len(given) > 1:
        return site.add(Merge("max" if any_will_do else "min"), *given, suffix="mask")
    return given[0] if given else None
