#!/usr/bin/env python3
"""Runs fixture_makers/blocks.py."""

from fixture_makers.blocks import main

if __name__ == "__main__":
    main()
