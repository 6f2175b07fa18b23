"""Makes variants, traces, quantizations and dumps of a trained model, and diffs some of them."""
