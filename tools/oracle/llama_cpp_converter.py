"""Run llama.cpp's own converter on tiny models, whose tokenizers it does not know.

It needs the `gguf` package of its own source tree, so it runs in a process of its own:
`python llama_cpp_converter.py SOURCE_TREE JOBS`, where JOBS is a JSON list of `Job`.
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# A folder, the file to write, and the converter's options, such as `fuse_gate_up_exps`.
Job = tuple[Path, Path, dict[str, bool]]


def convert(tree: Path, jobs: list[Job]) -> None:
    subprocess.run([sys.executable, "-P", __file__, tree, json.dumps(jobs, default=str)], check=True)


def convert_here(folder: Path, out: Path, options: dict[str, bool]) -> None:
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    config = json.loads((folder / "config.json").read_text())
    kind: Any = conversion.get_model_class(config["architectures"][0])
    # The converter fails on a family that usually has a draft layer, if it finds none.
    kind.no_mtp = not any(key in config for key in ("mtp_num_hidden_layers", "n_routed_experts"))
    model = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, out, model_name="tiny", **options)
    model = getattr(model, "impl", model)
    model.get_vocab_base_pre = lambda _: "gpt-2"
    model.set_vocab = model._set_vocab_gpt2
    model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    # For some families, transformers would add their own special tokens.
    transformers: Any = importlib.import_module("transformers")
    transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
    for source, file, chosen in json.loads(sys.argv[2]):
        convert_here(Path(source), Path(file), chosen)
