//! Reads and writes LLM checkpoints, accounting for every tensor.
