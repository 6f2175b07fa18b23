"""Faults outside the forward pass: in the ids that go in, and in where a reply stops."""

from gauntlet_runs.faults.site import CHECKPOINT, ENGINE, Site, fault
from oracle import tiny_tokenizer
from oracle.folder import read_json

PROMPT = "The cafe serves tea in the user's stand"


@fault("token-ids", ENGINE, outside=True)
def other_ids(site: Site) -> str:
    ids, at = site.ids, site.rng.randrange(2, len(site.ids) - 2)
    pieces = [site.rng.randrange(3, site.model.config["vocab_size"]) for _ in "ab"]
    edits = {
        "the first token is doubled": [ids[0], *ids],
        "the first token is missing": ids[1:],
        f"token {at} is split in two": [*ids[:at], *pieces, *ids[at + 1 :]],
    }
    name = site.rng.choice(list(edits))
    site.ids = edits[name]
    return name


@fault("token-ids", CHECKPOINT, needs="tokenizer", outside=True)
def other_tokenizer(site: Site) -> str:
    tokenizer = read_json(site.model.folder / "tokenizer.json")
    template = tokenizer["post_processor"]["single"]
    how = site.rng.choice(("adds no BOS", "adds two BOS", "adds a space before the text"))
    if how == "adds a space before the text":
        tokenizer["pre_tokenizer"]["add_prefix_space"] = True
    else:
        template[:1] *= 0 if how == "adds no BOS" else 2
    site.model.files["tokenizer.json"] = tokenizer
    site.arguments = ["--prompt", PROMPT]
    return f"the tokenizer {how}"


@fault("token-ids", CHECKPOINT, needs="tokenizer", outside=True)
def other_template(site: Site) -> str:
    settings = read_json(site.model.folder / "tokenizer_config.json")
    lost = site.rng.choice(("{{ bos_token }}", "Be brief.", "<|im_end|>"))
    settings["chat_template"] = settings["chat_template"].replace(lost, "")
    site.model.files["tokenizer_config.json"] = settings
    site.arguments = ["--prompt", PROMPT, "--chat"]
    return f"the chat template lacks {lost}"


@fault("stop-token", CHECKPOINT, needs="tokenizer", outside=True)
def end_of_turn_lost(site: Site) -> str:
    generation = read_json(site.model.folder / "generation_config.json")
    generation["eos_token_id"] = site.rng.choice((tiny_tokenizer.EOS, [tiny_tokenizer.EOS]))
    site.model.files["generation_config.json"] = generation
    return "<|im_end|> no longer ends a reply"
