"""Write fixtures/text: what transformers makes of vocab.json tokenizers and of chat templates."""

import json
import tempfile
from pathlib import Path

from tokenizers import pre_tokenizers
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from oracle import tiny_tokenizer
from oracle.folder import Json, fresh, write_json
from oracle.llama_cpp import AWKWARD

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
# GPT-2 keeps digits together, and Qwen2 does not.
MERGES = (*tiny_tokenizer.MERGES, "1 2")
END = 256 + len(MERGES)
TEXTS = (*AWKWARD, "cafe\u0301 12<|endoftext|>", "a <img> b<IMG_CONTEXT> <box>c <box> tea", "")
CONFIG = "tokenizer_config.json"
GPT2, QWEN2 = ({"tokenizer_class": name} for name in ("GPT2Tokenizer", "Qwen2TokenizerFast"))
CHAT = {"<|im_start|>": END + 1, "<|im_end|>": END + 2, "<IMG_CONTEXT>": END + 3}
LISTED = {str(id_): {"content": text, "special": True} for text, id_ in CHAT.items()}
ODD = {
    str(END + 1): {"content": "<img>", "lstrip": True, "rstrip": True},
    str(END + 2): {"content": "<box>", "single_word": True},
    str(END + 3): {"content": "caf\u00e9", "normalized": True},
}
# Each case is a model among the fixtures, and the files beside vocab.json and merges.txt.
TOKENIZERS: dict[str, tuple[str, dict[str, Json]]] = {
    "gpt2-by-family": ("gpt2", {}),
    "qwen2-by-family": ("qwen3-bias", {}),
    "qwen2-overrules-the-class": ("qwen2-yarn-window", {CONFIG: GPT2}),
    "gpt2-with-bos-and-space": (
        "llama",
        {CONFIG: GPT2 | {"add_bos_token": True, "add_prefix_space": True}},
    ),
    "qwen2-fine-tuned": (
        "llama",
        {
            CONFIG: QWEN2 | {"added_tokens_decoder": LISTED, "eos_token": "<|im_end|>"},
            "added_tokens.json": CHAT,
        },
    ),
    "qwen2-older-files": (
        "llama",
        {
            CONFIG: QWEN2,
            "added_tokens.json": CHAT,
            "special_tokens_map.json": {
                "eos_token": {"content": "<|im_end|>"},
                "additional_special_tokens": ["<|im_start|>"],
            },
        },
    ),
    "qwen2-odd-tokens": (
        "llama",
        {CONFIG: QWEN2 | {"added_tokens_decoder": ODD}, "added_tokens.json": {"tea": END + 4}},
    ),
    "gpt2-unlisted-specials": (
        "llama",
        {CONFIG: GPT2 | {"additional_special_tokens": ["<box>", "ea"], "pad_token": "<img>"}},
    ),
}

VALUES = ("none", "nothing", "true", "1", "1.5", "'a'", "[1]", "{'a': 1}", "range(2)", "messages")
TESTS = ("iterable", "sequence", "number", "integer", "mapping", "string", "boolean", "defined")
NESTED = """{'b': [1, 2.0, none, true, []], 'a': {'é': "it's <x>\\n"}, 'c': {}}"""
EXPRESSIONS = (
    *("[" + ", ".join(f"{value} is {test}" for value in VALUES) + "]" for test in TESTS),
    "tools is iterable and tools | length > 0",
    "nothing | length",
    NESTED,
    f"{NESTED} | string",
    *(
        f"{NESTED} | tojson({options})"
        for options in (
            "",
            "indent=2",
            "ensure_ascii=true, sort_keys=true",
            "separators=(',', ':')",
        )
    ),
    "{1: '🙂'} | tojson(ensure_ascii=true)",
    "['é a b'.find('a'), 'é a a'.rfind('a'), 'é'.find('x'), 'é a'.index('a')]",
    "['a.b.c'.rsplit('.', 1), 'a.b.c'.partition('.')[2], 'a.b.c'.rpartition('.')[0]]",
    "['<a>'.removeprefix('<'), '<a>'.removesuffix('>'), '<a>'.removesuffix('<')]",
)
TURNS = [{"role": "user", "content": "Hi"}]


def tokenize(model: str, files: dict[str, Json], shared: Path) -> Json:
    with tempfile.TemporaryDirectory() as scratch:
        for path in (
            FIXTURES / model / "config.json",
            shared / "vocab.json",
            shared / "merges.txt",
        ):
            (Path(scratch) / path.name).write_bytes(path.read_bytes())
        for name, content in files.items():
            write_json(Path(scratch) / name, content)
        tokenizer = AutoTokenizer.from_pretrained(scratch)
    ids = {text: tokenizer.encode(text) for text in TEXTS}
    decoded = [tokenizer.decode(own, skip_special_tokens=True) for own in ids.values()]
    eos = tokenizer.eos_token_id
    return {"model": model, "files": files, "ids": ids, "decoded": decoded, "eos": eos}


def render(template: str) -> str:
    rendered, _ = render_jinja_template([TURNS], chat_template=template, add_generation_prompt=True)
    return str(rendered[0])


def write_lines(path: Path, entries: Json) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    root = fresh(FIXTURES / "text")
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [*(merge.replace(" ", "") for merge in MERGES), "<|endoftext|>"]
    vocab = json.dumps({piece: id_ for id_, piece in enumerate(pieces)}, ensure_ascii=False)
    (root / "vocab.json").write_text(vocab + "\n", encoding="utf-8")
    (root / "merges.txt").write_text("\n".join(("#version: 0.2", *MERGES, "")), encoding="utf-8")
    cases = {name: tokenize(model, files, root) for name, (model, files) in TOKENIZERS.items()}
    write_lines(root / "tokenizers.json", cases)
    templates = ("{{ " + expression + " }}" for expression in EXPRESSIONS)
    write_lines(root / "templates.json", {template: render(template) for template in templates})
