#!/usr/bin/env python3
"""Runs consumers/gguf_files.py."""

import sys

from consumers.gguf_files import main

if __name__ == "__main__":
    sys.exit(main())
