#!/usr/bin/env python3
"""Runs fixture_makers/dumps.py."""

from fixture_makers.dumps import main

if __name__ == "__main__":
    main()
