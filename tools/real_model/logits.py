"""Write what transformers gives for a real model on one prompt, small enough to keep as a fixture.

PYTHONPATH=tools python -m real_model.logits openai-community/gpt2 fixtures/real/gpt2.json
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoTokenizer

from oracle.recording import text_expectation
from oracle.trace_hf import load
from real_model.traces import PROMPT

TOP = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("out", type=Path, help="a JSON file")
    args = parser.parse_args()

    model = load(args.model, "f32", "eager")
    expected = text_expectation(model, AutoTokenizer.from_pretrained(args.model), PROMPT)
    with torch.no_grad():
        top = model(torch.tensor([expected["ids"]])).logits[0].topk(TOP)
    expected["top_ids"] = top.indices.tolist()
    expected["top_logits"] = [[round(logit, 5) for logit in row] for row in top.values.tolist()]
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    args.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
