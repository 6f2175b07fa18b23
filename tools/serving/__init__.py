"""Holds the rules of `convert --for` against the engines' own loaders."""
