"""The replies of each kind of server. Each raises ValueError for a request that it refuses."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from endpoints.engine import Completion, Step

Json = dict[str, Any]
Layout = Callable[[Json, Completion, Any], Json]
OPENAI_FIELDS = {"model", "messages", "max_tokens", "stream", "temperature", "logprobs"}
LEAST_LOGPROB = -9999.0


def reply(request: Json, done: Completion, tokenizer: Any, logprobs: Json | None) -> Json:
    text = tokenizer.decode([each.id for each in done.output], skip_special_tokens=True)
    said = {"message": {"content": text}} if "messages" in request else {"text": text}
    reason = "stop" if done.has_stopped else "length"
    usage = {"prompt_tokens": len(done.prompt_ids), "completion_tokens": len(done.output)}
    return {"choices": [said | {"logprobs": logprobs, "finish_reason": reason}], "usage": usage}


def steps_of(request: Json, done: Completion) -> list[Step]:
    return (done.prompt if request.get("echo") else []) + done.output


def listed(steps: list[Step], name: Callable[[int], str], count: int, as_objects: bool) -> Json:
    tops = [
        {name(id_): max(value, LEAST_LOGPROB) for id_, value in list(s.logprobs.items())[:count]}
        for s in steps
    ]
    own = [each.logprobs.get(each.id) for each in steps]
    if not as_objects:
        tokens = [name(each.id) for each in steps]
        return {"tokens": tokens, "token_logprobs": own, "top_logprobs": [t or None for t in tops]}

    def entry(each: Step, logprob: float | None, top: dict[str, float]) -> Json:
        others = [{"token": token, "logprob": value} for token, value in top.items()]
        return {"token": name(each.id), "logprob": logprob, "top_logprobs": others}

    return {"content": list(map(entry, steps, own, tops))}


def text_alone(request: Json, done: Completion, tokenizer: Any) -> Json:
    return reply(request, done, tokenizer, None)


def generated(request: Json, done: Completion, tokenizer: Any) -> Json:
    """The top 20 of each generated token, as text."""
    found = listed(done.output, tokenizer.decode, 20, "messages" in request)
    return reply(request, done, tokenizer, found)


def echoing(request: Json, done: Completion, tokenizer: Any) -> Json:
    """Those of the prompt too, by id."""
    found = listed(steps_of(request, done), "token_id:{}".format, 20, "messages" in request)
    return reply(request, done, tokenizer, found)


def provider(request: Json, done: Completion, tokenizer: Any) -> Json:
    """Only chats, only OpenAI's fields, and five candidates."""
    if request.keys() - OPENAI_FIELDS - {"top_logprobs"} or request.get("top_logprobs", 0) > 5:
        raise ValueError("unknown field")
    return reply(request, done, tokenizer, listed(done.output, tokenizer.decode, 5, True))


def vllm(request: Json, done: Completion, tokenizer: Any) -> Json:
    """vLLM's own code reads the request, and writes the log-probabilities."""
    from vllm.entrypoints.openai.chat_completion import protocol as chats
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion import protocol as completions
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
    from vllm.logprobs import Logprob

    is_chat, steps = "messages" in request, steps_of(request, done)
    read = (chats.ChatCompletionRequest if is_chat else completions.CompletionRequest)(**request)
    serving: Any = object.__new__(OpenAIServingChat if is_chat else OpenAIServingCompletion)
    serving.return_tokens_as_token_ids = False
    write = serving._create_chat_logprobs if is_chat else serving._create_completion_logprobs
    found = write(
        token_ids=[each.id for each in steps],
        top_logprobs=[{i: Logprob(v) for i, v in s.logprobs.items()} or None for s in steps],
        num_output_top_logprobs=read.top_logprobs if is_chat else read.logprobs,
        tokenizer=tokenizer,
        return_as_token_id=read.return_tokens_as_token_ids,
    )
    stated = {"prompt_token_ids": done.prompt_ids} if read.return_token_ids else {}
    return reply(request, done, tokenizer, found.model_dump()) | stated


def sglang(request: Json, done: Completion, tokenizer: Any) -> Json:
    """The same by SGLang's."""
    from sglang.srt.entrypoints.openai import protocol, serving_chat, utils

    is_chat, steps = "messages" in request, steps_of(request, done)
    (protocol.ChatCompletionRequest if is_chat else protocol.CompletionRequest)(**request)
    own = [(s.logprobs.get(s.id), s.id, tokenizer.decode(s.id)) for s in steps]
    tops = [[(v, i, tokenizer.decode(i)) for i, v in s.logprobs.items()] or None for s in steps]
    if is_chat:
        serving: Any = object.__new__(serving_chat.OpenAIServingChat)
        serving.tokenizer_manager = SimpleNamespace(tokenizer=tokenizer)
        meta = {"output_token_logprobs": own, "output_top_logprobs": tops}
        found = serving._process_response_logprobs({"meta_info": meta})
    else:
        found = utils.to_openai_style_logprobs(None, own, None, tops, tokenizer)
    return reply(request, done, tokenizer, found.model_dump())
