"""Lowers a loop to a row program: `analysis` applies the `rules`, `lowering` keeps what is needed, `call` runs it."""
