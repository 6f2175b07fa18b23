"""Check that Ollama imports what `convert --for ollama` writes, and prompts as transformers does.

It starts an Ollama server of its own, on the loopback address, with its models in WORK.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from consumers.formats import FIXTURES, Bloomery, Failed, load_tokenizer, require, run
from oracle.folder import Json

START_SECONDS = 60
ROLES = ("system", "user", "assistant", "user")
CHATS = [
    [{"role": role, "content": f"Message {at}: who are you?"} for at, role in enumerate(roles)]
    for roles in (ROLES[1:2], ROLES[:2], ROLES[1:], ROLES)
]
# Each goes into the tiny Llama's folder. Its tokenizer adds a BOS token.
TEMPLATES = {
    "a BOS token": "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}"
    "{{ eos_token }}{% endfor %}[assistant]\n",
    "quotes and braces": '{{ bos_token }}{% for m in messages %}""" {{ "{{ .X }}" }}\\ é\t'
    "{{ m.role }} {{ m.content }}{% endfor %}>",
}


def post(address: str, path: str, request: Json) -> Json:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/api/{path}", json.dumps(request).encode()) as reply:
        return dict(json.load(reply))


@contextmanager
def server(program: Path, home: Path) -> Iterator[dict[str, str]]:
    """Yields the environment under which `program` talks to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": address}
    environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}
    with (home / "ollama.log").open("w") as log:
        process = subprocess.Popen([program, "serve"], env=environment, stdout=log, stderr=log)
    try:
        for _ in range(START_SECONDS):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(1)
        else:
            raise Failed("Ollama did not start")
        yield environment
    finally:
        process.terminate()
        process.wait()


def check(program: Path, source: Path, template: str | None, bloomery: Bloomery) -> str:
    if template:
        source = shutil.copytree(source, bloomery.scratch / "source")
        (source / "chat_template.jinja").write_text(template)
    out = bloomery.convert(source, "a model.gguf", "--for", "ollama", "--no-verify")
    tokenizer = load_tokenizer(source)
    added = tokenizer.decode(tokenizer("")["input_ids"])
    with server(program, bloomery.scratch.absolute()) as environment:
        create: list[str | Path] = [program, "create", "ours", "-f", f"{out}.Modelfile"]
        done = subprocess.run(create, env=environment, capture_output=True, text=True, check=False)
        require(done.returncode == 0, f"ollama create: {done.stderr[-300:]}")
        ask = partial(post, environment["OLLAMA_HOST"], "chat")
        for chat in CHATS:
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            request: Json = {"model": "ours", "messages": chat, "stream": False}
            request["options"] = {"num_predict": 1, "num_thread": 1, "num_ctx": 512}
            rendered = ask(request | {"_debug_render_only": True})["_debug_info"]
            found = added + rendered["rendered_template"]
            require(found == text, f"Ollama's prompt is {found!r}, not {text!r}")
        count = len(tokenizer(text, add_special_tokens=False)["input_ids"])
        seen = ask(request)["prompt_eval_count"]
        require(seen == count, f"Ollama runs {seen} tokens, not {count}")
    return f"{len(CHATS)} chats give transformers' prompt, and the last its {count} tokens"


def checks(
    args: argparse.Namespace, model: Path
) -> Iterator[tuple[str, Callable[[Bloomery], str]]]:
    yield "Ollama: the model", partial(check, args.ollama, model, None)
    for name, template in TEMPLATES.items():
        yield (
            f"Ollama: a template with {name}",
            partial(check, args.ollama, FIXTURES / "llama", template),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ollama", type=Path, required=True, help="the ollama program")
    sys.exit(run(parser, checks))
