"""The built-in backends, one file each, found through entry points."""
