"""A byte-level BPE tokenizer with a few merges, a BOS and a chat template."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from oracle.folder import write_json

# Each is "left right"; Ġ stands for a space, and "Ã ©" joins the two bytes of é.
MERGES = (
    *("h e", "T he", "Ġ c", "a f", "Ġc af", "Ã ©", "Ġ i", "Ġi n", "Ġ s", "e r"),
    *("Ġs er", "v e", "ve s", "Ġ t", "e a", "Ġt ea", "u s", "us er", "s t", "a n"),
)
SPECIALS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
BOS, EOS, _, IM_END = range(256 + len(MERGES), 256 + len(MERGES) + len(SPECIALS))

# The indents and the newlines after block tags vanish only with lstrip_blocks and trim_blocks.
CHAT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if loop.first and message['role'] != 'system' %}
<|im_start|>system
Be brief.<|im_end|>
    {% endif %}
<|im_start|>{{ message['role'] }}
{{ message['content'].strip() }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


def write(folder: Path) -> None:
    merges = [tuple(merge.split()) for merge in MERGES]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIALS))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": "<s>",
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "eos_token": "</s>",
        "extra_special_tokens": ["<|im_start|>", "<|im_end|>"],
        "model_max_length": 256,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    write_json(folder / "tokenizer_config.json", settings)
    generation = {"bos_token_id": BOS, "eos_token_id": [EOS, IM_END], "pad_token_id": EOS}
    write_json(folder / "generation_config.json", generation)
