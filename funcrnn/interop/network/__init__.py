"""The neutral description of a network, which every framework is read into and written from."""
