"""Scores bloomery on tiny random models of the architectures of transformers."""
