"""Runs real quantizers and a real fine-tune on SmolLM2, and checks what bloomery says of each."""
