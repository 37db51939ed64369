"""The JSON files in which models of guitar amplifiers and effects are shared."""
