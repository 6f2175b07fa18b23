"""Generates with transformers: `MODEL PROMPT...`."""

import sys

import torch
import transformers

folder, *prompts = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
inputs = tokenizer(prompts, return_tensors="pt", padding=True)
print(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=6, do_sample=False)))
