"""A small inference engine on transformers, with faults that can be switched on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

TOP = 20


@dataclass(frozen=True)
class Faults:
    """Each has its harmless value."""

    dtype: str = "bfloat16"
    config: dict[str, Any] = field(default_factory=dict)
    rope: dict[str, Any] = field(default_factory=dict)
    attention_scale: float = 1.0
    window: int | None = None
    # Of the positions: in decode, past 300 tokens, in a batch, and on a prompt that it has seen.
    offsets: dict[str, int] = field(default_factory=dict)
    # The tokens that it keeps of a prompt, and whether it still counts them all.
    context: int | None = None
    hides_cut: bool = False
    added_bos: int = 0
    system: str | None = None
    ignores_stop: bool = False
    # The log-probabilities are taken after these.
    temperature: float = 1.0
    repetition_penalty: float = 1.0
    top_p: float = 1.0


@dataclass
class Step:
    id: int
    # The token's own comes first, and then the likeliest in order. Empty for a prompt's first.
    logprobs: dict[int, float]


@dataclass
class Completion:
    prompt_ids: list[int]
    prompt: list[Step]
    output: list[Step]
    has_stopped: bool


def step(id_: int, logprobs: Any) -> Step:
    top = logprobs.topk(TOP)
    likeliest = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return Step(id_, {id_: float(logprobs[id_])} | likeliest)


class Engine:
    def __init__(self, folder: Path, faults: Faults) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, **faults.config)
        config.rope_parameters.update(faults.rope)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=getattr(torch, faults.dtype)
        )
        for module in self.model.modules():
            if hasattr(module, "scaling"):
                module.scaling *= faults.attention_scale
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.faults = faults
        self.seen: set[tuple[int, ...]] = set()
        self.sampler = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(faults.repetition_penalty),
                transformers.TemperatureLogitsWarper(faults.temperature),
                transformers.TopPLogitsWarper(faults.top_p),
            ]
        )

    def encode(self, request: dict[str, Any]) -> list[int]:
        if "messages" in request:
            messages = request["messages"]
            if self.faults.system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self.faults.system}, *messages]
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            ids = self.tokenizer.encode(text, add_special_tokens=False)
        else:
            prompt = request["prompt"]
            ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        added = self.faults.added_bos
        return [self.tokenizer.bos_token_id] * added + list(ids[max(-added, 0) :])

    def logits(self, ids: list[int], cache: Any, occasions: set[str]) -> Any:
        start = cache.get_seq_length()
        queries, keys = torch.arange(start, start + len(ids)), torch.arange(start + len(ids))
        offsets = self.faults.offsets
        positions = queries + offsets.get("long", 0) * (queries >= 300)
        # The later half moves, as rope would not show a shift of all the tokens.
        is_late = queries >= len(keys) // 2
        positions = positions + is_late * sum(offsets.get(name, 0) for name in occasions)
        distance = queries[:, None] - keys
        mask = (distance >= 0) & (distance < (self.faults.window or len(keys)))
        given = mask[None, None] if self.faults.window else torch.ones(1, len(keys))
        output = self.model(
            torch.tensor([ids]),
            position_ids=positions[None],
            attention_mask=given,
            past_key_values=cache,
        )
        return output.logits[0].float()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def complete(
        self, ids: list[int], count: int, samples: bool = False, is_batched: bool = False
    ) -> Completion:
        faults, sent = self.faults, ids
        ids = ids[-(faults.context or len(ids)) :]
        occasions = {"cached"} if tuple(ids) in self.seen else set()
        occasions |= {"batch"} if is_batched else set()
        self.seen.add(tuple(ids))
        cache = transformers.DynamicCache(config=self.model.config)
        logits = self.logits(ids, cache, occasions)
        prompt = [Step(ids[0], {}), *map(step, ids[1:], logits.log_softmax(-1))]
        output: list[Step] = []
        while True:
            context = torch.tensor([ids + [each.id for each in output]])
            logprobs = self.sampler(context, logits[-1:].clone())[0].log_softmax(-1)
            chosen = int(logprobs.exp().multinomial(1) if samples else logprobs.argmax())
            output.append(step(chosen, logprobs))
            ends = torch.tensor(self.model.generation_config.eos_token_id)
            stops = bool((ends == chosen).any()) and not faults.ignores_stop
            if stops or len(output) == count:
                return Completion(sent if faults.hides_cut else ids, prompt, output, stops)
            logits = self.logits([chosen], cache, occasions | {"decode"})
