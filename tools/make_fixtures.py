#!/usr/bin/env python3
"""Runs fixture_makers/llama.py."""

from fixture_makers.llama import main

if __name__ == "__main__":
    main()
