"""Code shared by the scripts that make bloomery's test data. It shares nothing with the Rust.

`folder`, `internlm2` and `awq` need only numpy; the rest need tools/requirements-oracle.txt.
"""
