"""Positions in a tree, byte by byte: what may come next, and the shortest way to the end."""
