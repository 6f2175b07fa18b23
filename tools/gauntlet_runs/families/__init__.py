"""The suite that plants faults in transformers' own code, for the blocks that Llama lacks."""
