"""Runs exact tensor code fast on a GPU: traced once, fused, and replayed as a CUDA graph."""
