//! Tokenizers and stop tokens in a diff.
