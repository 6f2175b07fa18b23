"""What .ci/run and tools/full-check share."""
