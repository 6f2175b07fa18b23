"""Tiny random models of families that are not built in."""

import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 283,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
SETTINGS = {
    "dots1": {
        "head_dim": 16,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
    },
    "hyperclovax": {
        "num_key_value_heads": 2,
        "residual_multiplier": 0.5,
        "logits_scaling": 0.25,
        "use_post_norm": False,
    },
    "mamba": {"state_size": 8},
    "albert": {"embedding_size": 32},
    "vit": {"image_size": (32, 48), "patch_size": 8},
}


class Models:
    def __init__(self, root):
        self.root = root

    def auto_class(self, model_type):
        is_causal = model_type not in ("albert", "vit")
        return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel

    def folder(self, model_type):
        folder = self.root / model_type
        if not folder.exists():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(model_type, **SIZES, **SETTINGS[model_type])
            model = self.auto_class(model_type).from_config(config)
            for name, weight in model.named_parameters():
                if weight.squeeze().ndim > 1 and "A_log" not in name:
                    weight.data.normal_(std=weight.shape[-1] ** -0.5)
            model.to(torch.bfloat16).save_pretrained(folder)
        return folder

    def load(self, model_type, dtype=torch.bfloat16, **changes):
        folder = self.folder(model_type)
        return self.auto_class(model_type).from_pretrained(folder, dtype=dtype, **changes)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))
