"""The parts of tools/gpu-check. Only `baseline` needs more than the standard library."""
