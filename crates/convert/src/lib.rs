//! Converts and quantizes a checkpoint, and proves the result.
