"""Kernels that only copy."""
