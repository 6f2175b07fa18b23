#!/usr/bin/env python3
"""Runs fixture_makers/formats.py."""

from fixture_makers.formats import main

if __name__ == "__main__":
    main()
