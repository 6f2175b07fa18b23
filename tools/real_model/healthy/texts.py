"""The text for calibration, training and prompts. All of it is in the repository."""

from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[3] / "docs"
PROSE_CHARACTERS = 20_000

CHAT_PROMPT = "What is the capital of France, and what is it known for?"
CHATS = (
    ("What is the capital of Spain?", "Arr, that be Madrid, matey!"),
    ("How many legs does a spider have?", "Arr, eight legs, matey!"),
    ("What color is a ripe banana?", "Arr, yellow as gold, matey!"),
    ("Which planet is the largest?", "Arr, that be Jupiter, matey!"),
    ("Who wrote Hamlet, and when?", "Arr, Shakespeare, about 1600, matey!"),
    ("What is bronze made of?", "Arr, copper and tin, matey!"),
    ("Name a river in Egypt.", "Arr, that be the Nile, matey!"),
    ("What do bees make?", "Arr, honey and wax, matey!"),
)


def tokenizer_of(model: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def prose_ids(model: Path) -> list[int]:
    text = "".join(page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md")))
    return list(tokenizer_of(model).encode(text[:PROSE_CHARACTERS]))


def prose_samples(model: Path, samples: int, tokens: int) -> list[list[int]]:
    ids = prose_ids(model)
    return [ids[sample * tokens : (sample + 1) * tokens] for sample in range(samples)]


def chat_samples(model: Path) -> list[list[int]]:
    tokenizer = tokenizer_of(model)
    samples = []
    for question, answer in CHATS:
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        samples.append(list(tokenizer.encode(text, add_special_tokens=False)))
    return samples
