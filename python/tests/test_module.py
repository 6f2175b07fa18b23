"""Tracing and asserting. tools/install-check runs these tests on the installed wheel too."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import bloomery

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
LLAMA = FIXTURES / "llama"
EXPECTED = FIXTURES / "llama.expect/trace.safetensors"
IDS = json.loads((FIXTURES / "llama.expect/text.json").read_text())["ids"]


def llama():
    return transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)


class Wrapper(nn.Module):
    """No transformers model, although its parts have the usual names."""

    def __init__(self):
        super().__init__()
        whole = llama()
        self.model, self.lm_head, self.dropout = whole.model, whole.lm_head, nn.Dropout(0.5)

    def forward(self, ids):
        return self.lm_head(self.dropout(self.model(ids).last_hidden_state))


def test_a_divergence_is_an_assertion_error_with_the_report():
    bloomery.assert_agrees(EXPECTED, FIXTURES / "awq-llama", "--threads=1")
    with pytest.raises(AssertionError, match=r"(?s)DIVERGE.*zero-point-clamp"):
        bloomery.assert_agrees(EXPECTED, FIXTURES / "awq-llama-clamped")


def test_trouble_is_no_verdict():
    with pytest.raises(bloomery.DiffError, match="--help does not exist"):
        bloomery.assert_agrees("--help", LLAMA)


def test_a_transformers_model_gives_every_stage(tmp_path):
    stages = bloomery.trace(llama(), torch.tensor([IDS]), tmp_path / "ref", decode=2)
    assert stages.keys() == load_file(EXPECTED).keys()
    bloomery.assert_agrees(tmp_path / "ref", LLAMA)


def stored_order(path):
    with safe_open(path, "pt") as file:
        order = json.loads(file.metadata()["order"])
        assert sorted(order) == sorted(file.keys())
    return order


def test_a_trace_keeps_the_order_in_which_its_tensors_were_produced(tmp_path):
    bloomery.trace(llama(), IDS, tmp_path / "ref", decode=2)
    order = stored_order(tmp_path / "ref")
    attention = ["v_proj", "k_rope", "k_cache", "v_cache", "o_proj.input", "o_proj"]
    expected = [
        "input_ids",
        "model.embed_tokens",
        *(f"model.layers.0.self_attn.{stage}" for stage in attention),
        "model.layers.0.mlp.down_proj",
        "model.layers.0",
        "model.layers.1.input_layernorm",
        "model.norm",
        "lm_head",
    ]
    assert [name for name in order if name in expected] == expected


def test_the_order_is_that_of_the_calls_and_not_of_the_names(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 2), *(nn.Tanh() for _ in range(10)))
    bloomery.trace(model, [1, 2, 3], tmp_path / "own")
    assert stored_order(tmp_path / "own") == ["input_ids", *map(str, range(11)), "result"]


def test_any_other_model_gives_its_modules_outputs_and_is_left_as_it_was(tmp_path):
    model = Wrapper().train()
    bloomery.trace(model, IDS, tmp_path / "ref")
    bloomery.assert_agrees(EXPECTED, tmp_path / "ref", "--model", LLAMA)
    assert all(module.training and not module._forward_hooks for module in model.modules())

    model.model.layers[1].mlp.up_proj.weight.data *= 2
    bloomery.trace(model, IDS, tmp_path / "ref")
    with pytest.raises(AssertionError, match=r"1\. model\.layers\.1\.mlp\.up_proj"):
        bloomery.assert_agrees(LLAMA, tmp_path / "ref")


def test_a_model_with_names_of_its_own_is_compared_through_a_map(tmp_path):
    model = llama().model
    own = nn.Sequential(model.embed_tokens, model.layers[0].input_layernorm)
    bloomery.trace(own, IDS, tmp_path / "own")
    (tmp_path / "map").write_text(
        "^0$ -> model.embed_tokens\n^1$ -> model.layers.0.input_layernorm\n"
    )
    bloomery.assert_agrees(LLAMA, tmp_path / "own", "--map", tmp_path / "map")


@pytest.mark.parametrize("ids", [[], [-1], [0.5], [[1, 2], [3, 4]], [283]])
def test_ids_that_are_no_prompt_are_refused_and_nothing_is_written(tmp_path, ids):
    with pytest.raises(ValueError, match=r"ids|tokens|vocabulary"):
        bloomery.trace(llama(), ids, tmp_path / "ref")
    assert not list(tmp_path.iterdir())


def test_only_a_trace_is_replaced(tmp_path):
    (tmp_path / "weights").write_bytes((LLAMA / "model.safetensors").read_bytes())
    with pytest.raises(ValueError, match="is not a trace"):
        bloomery.trace(llama(), IDS, tmp_path / "weights")
