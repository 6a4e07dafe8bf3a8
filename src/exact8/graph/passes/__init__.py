"""Rewrites of the graph itself, done once at load."""
