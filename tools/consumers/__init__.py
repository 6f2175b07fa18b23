"""Loads what bloomery writes in the programs that are meant to read it."""
