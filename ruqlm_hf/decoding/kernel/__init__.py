"""The code that Numba compiles. Nothing here checks an address or an index: its callers have.

A forward pass is a table of operations (`records.Op`), which `loop.advance` runs and `threads` shares out.
"""
