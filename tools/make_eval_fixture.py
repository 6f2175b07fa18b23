#!/usr/bin/env python3
"""Runs fixture_makers/evaluation.py."""

from fixture_makers.evaluation import main

if __name__ == "__main__":
    main()
