"""Strings, numbers and whitespace as lazily built automata over bytes."""
