"""Kernels and the geometric median: arrays in, arrays out."""
