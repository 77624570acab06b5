"""Processes on idle cores, which run the constraints that a host has not seen before."""
