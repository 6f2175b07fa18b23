"""Runs two builds of bloomery on the same inputs, and compares what they do."""
