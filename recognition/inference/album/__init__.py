"""Turning an album of photographs into a tree of aligned faces."""
