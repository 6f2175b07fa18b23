"""Generates with onnxruntime-genai: `FOLDER PROMPT`."""

import sys

import onnxruntime_genai as og

model = og.Model(sys.argv[1])
tokenizer, settings = og.Tokenizer(model), og.GeneratorParams(model)
ids = tokenizer.encode(sys.argv[2])
settings.set_search_options(max_length=len(ids) + 6, do_sample=False)
generator = og.Generator(model, settings)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
