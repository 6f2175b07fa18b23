"""Stock llama-server and Ollama, on SmolLM2."""

import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from endpoints.runner import Runner

START_SECONDS = 60
PROMPTS = 50
EPSILON = "llama.attention.layer_norm_rms_epsilon=float:0.001"
# The file, the flags, and the findings.
LLAMA_SERVER = {
    "F16": ("F16", "", None),
    "Q4_K_M": ("Q4_K_M", "", None),
    "q8_0-cache": ("F16", "-ctk q8_0 -ctv q8_0", None),
    "Q8_0": ("Q8_0", "", None),
    "Q4_0": ("Q4_0", "", None),
    "theta": ("F16", "--rope-freq-base 10000", "rope-theta: .* is 10000, .* to rounding.*"),
    "theta-Q4_K_M": ("Q4_K_M", "--rope-freq-base 10000", r"rope-theta\??: .* is 10000, .*"),
    "scale": ("F16", "--rope-freq-scale 0.25", "rope-scaling: .* of 4 over .* to rounding.*"),
    "scale-Q4_K_M": ("Q4_K_M", "--rope-freq-scale 0.5", "rope-scaling: .* of 2 over .*"),
    "yarn": (
        "F16",
        "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 2048",
        "rope-scaling: .*2048.*",
    ),
    "epsilon": ("F16", f"--override-kv {EPSILON}", "norm-eps: .* is 0.001, .* to rounding.*"),
    "template": ("F16", "--no-jinja --chat-template zephyr", "token-ids: .*"),
    "bos": ("F16", "--override-kv tokenizer.ggml.add_bos_token=bool:true", "token-ids: .*BOS.*"),
    "stop-token": ("F16", "--ignore-eos", "stop-token: .*"),
}
HEALTHY = ("F16", "Q4_K_M", "q8_0-cache")
# The file, what its Modelfile ends with, and the findings.
OLLAMA = {
    "F16": ("F16", "", None),
    "Q4_K_M": ("Q4_K_M", "", None),
    "theta": ("theta", "", "rope-theta: .* is 10000, .*"),
    "template": ("F16", 'TEMPLATE "{{ .Prompt }}"', "token-ids: .*"),
    "system": ("Q4_K_M", 'SYSTEM "Answer as a lighthouse keeper."', "token-ids: .*"),
    "context": ("F16", "PARAMETER num_ctx 256", "truncated-context: .*"),
}


def gguf(runner: Runner, kind: str) -> Path:
    path = runner.folder / f"{kind}.gguf"
    if not path.exists() and kind == "F16":
        runner.run("convert", runner.model, path, "--dtype=f16", "--for=ollama", "--no-verify")
    elif not path.exists() and kind == "theta":
        weights = gguf(runner, "F16").read_bytes()
        # The key is followed by its type, and then by its value.
        at = weights.index(b"llama.rope.freq_base") + len(b"llama.rope.freq_base") + 4
        path.write_bytes(weights[:at] + bytes.fromhex("00401c46") + weights[at + 4 :])
    elif not path.exists():
        assert runner.llama_cpp
        quantize = [runner.llama_cpp / "llama-quantize", gguf(runner, "F16"), path, kind]
        subprocess.run(list(map(str, quantize)), check=True, capture_output=True)
    return path


@contextmanager
def llama_server(runner: Runner, kind: str, flags: str) -> Iterator[str]:
    assert runner.llama_cpp
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    program, url = str(runner.llama_cpp / "llama-server"), f"http://127.0.0.1:{port}/v1"
    command = [program, "-m", str(gguf(runner, kind)), "--port", port, *flags.split()]
    with (runner.folder / "llama-server.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(10 * START_SECONDS):
            with suppress(OSError), direct.open(f"{url}/models"):
                break
            time.sleep(0.1)
        yield url
    finally:
        process.terminate()
        process.wait()


def check_llama_server(runner: Runner) -> None:
    for name, (kind, flags, expected) in LLAMA_SERVER.items():
        if runner.wants(f"llama-server/{name}"):
            with llama_server(runner, kind, flags) as url:
                runner.check(f"llama-server/{name}", expected, url)


def check_prompts(runner: Runner) -> None:
    """Healthy servers agree on passages of this project's own docs and code."""
    root = Path(__file__).parents[2]
    files = sorted(root.glob("docs/*.md"))[::2] + sorted(root.glob("python/bloomery/*/*.py"))
    texts = [text for file in files if len(text := file.read_text()) > 1500]
    for name in filter(lambda name: runner.wants(f"prompts/{name}"), HEALTHY):
        with llama_server(runner, *LLAMA_SERVER[name][:2]) as url:
            for index in range(PROMPTS):
                start, length = 20 * index, 20 + 37 * index % 300
                prompt = texts[index % len(texts)][start : start + length]
                as_chat = ["--chat"] * (index % 3 == 0)
                runner.check(f"prompts/{name}/{index}", None, url, "--prompt", prompt, *as_chat)


def check_ollama(runner: Runner) -> None:
    from consumers.ollama import server

    assert runner.ollama
    template = Path(f"{gguf(runner, 'F16')}.Modelfile").read_text().split("\n", 2)[2]
    with server(runner.ollama, runner.folder.absolute()) as environment:
        for name, (kind, more, expected) in OLLAMA.items():
            if not runner.wants(f"ollama/{name}"):
                continue
            file, own = runner.folder / "Modelfile", "" if "TEMPLATE" in more else template
            file.write_text(f"FROM {gguf(runner, kind).absolute()}\n{own}\n{more}\n")
            create = [str(runner.ollama), "create", name.lower(), "-f", str(file)]
            subprocess.run(create, env=environment, check=True, capture_output=True)
            url = f"http://{environment['OLLAMA_HOST']}/v1"
            runner.check(f"ollama/{name}", expected, url, "--served-model", name.lower())
