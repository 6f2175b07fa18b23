"""bloomery's quantizers beside llm-compressor and llama-quantize: size, KL, time and memory."""
