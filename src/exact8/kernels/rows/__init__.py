"""Kernels that read a whole row or tensor before they can finish any element of it."""
