"""Integer tensors to bytes under given distributions, as docs/formats/symbols.md specifies."""
