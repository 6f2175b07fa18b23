//! Convert, run and debug LLM checkpoints.
