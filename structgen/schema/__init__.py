"""JSON Schema as a typed tree, its rewrites, and positions in it. No torch, no backend."""
