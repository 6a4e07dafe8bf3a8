"""Operators on NumPy arrays. Each checks its arguments, packs its weights and plans its kernels."""
