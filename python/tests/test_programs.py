"""The program, as it starts a Python of its own for a model that is not built in."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import bloomery
from bloomery._diff import program

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
IDS = list(range(5, 245, 10))
OWN_CODE = """
import pathlib
from transformers import HyperCLOVAXConfig, HyperCLOVAXForCausalLM

pathlib.Path({ran!r}).touch()

class NovelConfig(HyperCLOVAXConfig):
    model_type = "novel"

class NovelForCausalLM(HyperCLOVAXForCausalLM):
    config_class = NovelConfig
"""


def run(*arguments, status, python=sys.executable, cwd=None):
    command = [program(), *map(str, arguments), "--python", python]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=cwd)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_a_checkpoints_code_runs_only_if_it_is_trusted(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelForCausalLM"}
    folder = edited(models.folder("hyperclovax"), tmp_path / "m", model_type="novel", auto_map=code)
    ran = tmp_path / "ran"
    for name in ("novel.py", "torch.py"):
        (folder / name).write_text(OWN_CODE.format(ran=str(ran)))
    bloomery.trace(models.load("hyperclovax"), IDS, trace := tmp_path / "trace")
    assert "--trust-remote-code" in run("diff", ".", trace, status=2, cwd=folder)
    assert not ran.exists()
    (folder / "torch.py").unlink()
    assert "AGREE" in run("diff", folder, trace, "--trust-remote-code", status=0)
    assert ran.exists()


def test_a_missing_package_gets_the_command_that_installs_it(models, tmp_path):
    (bare := tmp_path / "bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    bare.chmod(0o755)
    folder = models.folder("hyperclovax")
    said = run("diff", folder, folder, status=2, python=bare)
    assert f"{bare} -m pip install torch transformers" in said


def test_a_weight_that_is_not_stored_is_not_made_up(models, tmp_path):
    folder = edited(models.folder("hyperclovax"), tmp_path / "m")
    weights = {n: x.clone() for n, x in load_file(folder / "model.safetensors").items()}
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(bloomery.DiffError, match=r"not stored: `model\.layers\.1\.mlp\.up_proj"):
        bloomery.diff(models.folder("hyperclovax"), folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_device_is_passed_on(models):
    with pytest.raises(bloomery.DiffError, match="finds no CUDA device"):
        bloomery.diff(models.folder("hyperclovax"), models.folder("hyperclovax"), "--device=cuda")


def test_eval_gives_the_native_figures():
    sides = [FIXTURES / "llama", FIXTURES / "awq-llama", "--text", FIXTURES / "README.md"]
    options = ["--window=32", "--samples=4", "--json"]
    native, replayed = (
        json.JSONDecoder().raw_decode(run("eval", *sides, *options, "--replay", name, status=0))[0]
        for name in ("native", "torch")
    )
    for figure in ("kl", "top1", "perplexity", "reference_perplexity"):
        assert replayed[figure] == pytest.approx(native[figure], rel=1e-3)


def test_bisect_and_check_take_such_a_model(models, tmp_path):
    """The engine copies one of two runs, and prints the tokens that transformers generated."""
    for name, multiplier in (("on", 1.0), ("off", 0.5)):
        model = models.load("hyperclovax", torch.float32, residual_multiplier=multiplier)
        bloomery.trace(model, IDS, tmp_path / f"--fuse={name}")
        tokens = model.generate(torch.tensor([IDS]), max_new_tokens=3, do_sample=False)
        (tmp_path / f"--fuse={name}.txt").write_text(str(tokens[0, len(IDS) :].tolist()))
    case = f"""format = 1
        reference = "{models.folder("hyperclovax")}"
        ids = {IDS}
        max_new_tokens = 3
        latency.repeats = 3
        [engine]
        command = ["sh", "-c", 'cp ./$2=$3 "$1"; cat ./$2=$3.txt', "sh", "{{dump}}", "{{flags}}"]
        generate = {{ prints = "ids" }}
        [[decision]]
        flag = "--fuse"
        values = """
    (tmp_path / "search.toml").write_text(case + '["on", "off"]')
    said = run("bisect", tmp_path / "search.toml", status=0)
    assert "FIXED by fuse=off" in said and "residual_multiplier" in said
    assert "3 tokens as the model's greedy choice" in said
    (tmp_path / "fixed.case.toml").write_text(case.replace("latency", "#") + '["off", "on"]')
    run("check", tmp_path / "fixed.case.toml", status=0)


def test_the_walk_through_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    page = (FIXTURES.parent / "docs/porting.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    printed = capsys.readouterr().out
    for line in re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].splitlines():
        assert line.removesuffix("...").strip() in printed
