"""Plants faults in a PyTorch engine that shares nothing with bloomery, and scores `diff` on them.

`score` and `targets` need only the standard library. The rest needs tools/requirements-oracle.txt.
"""
