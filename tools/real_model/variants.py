"""Write relaid, quantized and deliberately broken copies of SmolLM2-135M-Instruct.

Needs only tools/requirements.txt. Files that a variant leaves alone are links to the source.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from oracle import awq, internlm2
from oracle.folder import Checkpoint, fresh, side_files, write_json

AWQ_GROUP = 64
GATE = "model.layers.17.mlp.gate_proj.weight"
UP = "model.layers.17.mlp.up_proj.weight"
DOWN = "model.layers.9.mlp.down_proj.weight"
NORM = "model.layers.5.post_attention_layernorm.weight"


def variants(source: Checkpoint) -> Iterator[tuple[str, Checkpoint]]:
    stored = source.tensors
    embedding = stored["model.embed_tokens.weight"]
    dtype = embedding.dtype
    yield "internlm2", internlm2.relay(source)

    theta = {"rope_theta": 10000.0}
    if parameters := source.config.get("rope_parameters"):
        theta = {"rope_parameters": parameters | theta}
    yield "broken-rope-theta", Checkpoint(source.config | theta, stored)

    yield "broken-swapped-gate-up", source.edited(tensors={GATE: stored[UP], UP: stored[GATE]})

    halved = (stored[DOWN].astype(np.float32) / 2).astype(dtype)
    yield "broken-halved-projection", source.edited(tensors={DOWN: halved})

    offset = (1 + stored[NORM].astype(np.float32)).astype(dtype)
    yield "broken-norm-offset", source.edited(tensors={NORM: offset})

    head = np.random.default_rng(0).normal(0, 0.02, embedding.shape).astype(dtype)
    yield (
        "broken-random-head",
        source.edited({"tie_word_embeddings": False}, {"lm_head.weight": head}),
    )

    correct = awq.quantize(source, AWQ_GROUP)
    yield "awq", correct
    yield "awq-clamped", awq.clamp(correct)


def write_variant(
    folder: Path, variant: Checkpoint, model: Path, same_weights: bool = False
) -> Path:
    fresh(folder)
    unchanged = side_files(model)
    if same_weights:
        unchanged += model.glob("model*.safetensors*")
        write_json(folder / "config.json", variant.config)
    else:
        variant.write(folder)
    for file in unchanged:
        (folder / file.name).symlink_to(file.absolute())
    if variant.config["model_type"] == "internlm2":
        internlm2.claim_tokenizer(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("out", type=Path, help="where each variant gets a folder")
    args = parser.parse_args()
    model = args.model.resolve()
    if model.is_relative_to(args.out.resolve()):
        parser.error("the output folder holds the model; choose another")
    try:
        source = Checkpoint.read(model)
    except FileNotFoundError as error:
        parser.error(str(error))
    if GATE not in source.tensors:
        parser.error(f"{model} has no {GATE}; give a float Llama of 18 layers or more")

    for name, variant in variants(source):
        same_weights = variant.tensors is source.tensors
        print(write_variant(args.out / name, variant, model, same_weights))


if __name__ == "__main__":
    main()
