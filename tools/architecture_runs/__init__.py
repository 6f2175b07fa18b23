"""Scores `bloomery diff` on two traces and no model, over the architectures of transformers."""
