"""Cuts the derivative of a loop into a forward and a backward loop. It knows no lowering and no backend."""
