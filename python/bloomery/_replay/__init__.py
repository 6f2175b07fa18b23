"""Replays a trace with a model's own PyTorch code, at the request of the `bloomery` program.

This package computes expected values and simulated noise. Every verdict is made in Rust. The
program holds a copy of these files, so they import nothing else of `bloomery`.
"""
