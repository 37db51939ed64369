"""Containers: zip, HDF5, pickle, safetensors, npz and JSON. Nothing here knows what a layer is."""
