"""SmolLM2 as transformers 5 saves it, and as a family with multipliers: `SMOLLM2 OUT`."""

import json
import sys
from pathlib import Path

import torch
import transformers

GRANITE_LAYERS = 4
EMBEDDING, RESIDUAL = 4.0, 0.5


def as_granite(llama: torch.nn.Module) -> torch.nn.Module:
    """The first layers of `llama`, with Granite's multipliers undone in the weights."""
    settings = llama.config.to_dict() | {
        "num_hidden_layers": GRANITE_LAYERS,
        "embedding_multiplier": EMBEDDING,
        "logits_scaling": 1 / EMBEDDING,
        "residual_multiplier": RESIDUAL,
        "attention_multiplier": llama.config.head_dim**-0.5,
    }
    for key in ("model_type", "architectures"):
        del settings[key]
    config = transformers.GraniteConfig(**settings)
    granite = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    granite.load_state_dict(llama.state_dict(), strict=False)
    granite.model.embed_tokens.weight.data /= EMBEDDING
    for layer in granite.model.layers:
        layer.self_attn.o_proj.weight.data /= RESIDUAL
        layer.mlp.down_proj.weight.data /= RESIDUAL
    return granite


def main(source: str, out: Path) -> None:
    llama = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    for name, model in (("resaved", llama), ("granite", as_granite(llama))):
        model.save_pretrained(out / name)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(out / name)
    # mlx-lm's Granite takes only the older spelling.
    config = json.loads((file := out / "granite" / "config.json").read_text())
    file.write_text(json.dumps(config | {"rope_theta": config["rope_parameters"]["rope_theta"]}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
