#!/usr/bin/env python3
"""Runs gpu/ptx.py."""

from gpu.ptx import main

if __name__ == "__main__":
    main()
