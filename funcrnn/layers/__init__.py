"""Stateless layers, and the arithmetic and checks that they share with the cells."""
