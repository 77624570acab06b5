"""Structural tags on the cursor: free text, loops, markup and raw values around JSON."""
