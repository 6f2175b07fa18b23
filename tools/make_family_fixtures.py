#!/usr/bin/env python3
"""Runs fixture_makers/families.py."""

from fixture_makers.families import main

if __name__ == "__main__":
    main()
