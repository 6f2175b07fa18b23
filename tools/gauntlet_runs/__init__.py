"""Plants faults in a PyTorch engine that shares nothing with bloomery, and scores `diff` on them.

`score` needs only the standard library. The rest needs tools/requirements-oracle.txt.
"""
