#!/usr/bin/env python3
"""Runs fixture_makers/text_files.py."""

from fixture_makers.text_files import main

if __name__ == "__main__":
    main()
