"""The count of tests, on the output of real cargo and through the functions that CI calls."""

import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[1]
TESTS = """
#[test] fn plain() {}
#[test] #[should_panic] fn panics() { panic!() }
#[test] #[ignore = "needs a corpus"] fn special() {}
"""
SCRIPT = """
set -euo pipefail
source tools/ci/parts.sh
parts=(plain special count)
part_plain() { cargo test --release; }
part_special() { cargo test --release -- --ignored; }
part_count() { count_tests $HAS; }
run_parts logs "$@"
"""


@pytest.fixture(scope="module")
def crate(tmp_path_factory):
    root = tmp_path_factory.mktemp("crate")
    shutil.copytree(TOOLS / "ci", root / "tools/ci")
    (root / "Cargo.toml").write_text(
        'package = { name = "demo", version = "0.1.0", edition = "2021" }\nlib.path = "lib.rs"'
    )
    (root / "lib.rs").write_text(TESTS)
    return root


def check(crate, parts, listed="", has=""):
    shutil.rmtree(crate / "logs", ignore_errors=True)
    (crate / "tools/ci/special-tests.txt").write_text(listed)
    command = ["bash", "-c", f"HAS={has}\n{SCRIPT}", "check", *parts.split(), "count"]
    done = subprocess.run(command, cwd=crate, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout


def test_it_passes_when_each_test_ran_in_some_part(crate):
    status, said = check(crate, "plain special")
    assert status == 0 and "3 of 3 tests ran" in said


def test_a_listed_test_may_be_left_out_and_is_named(crate):
    status, said = check(crate, "plain", "corpus demo special")
    assert status == 0 and "NOT RUN: demo special needs corpus" in said


def test_the_full_check_need_run_only_its_own_tests(crate):
    assert check(crate, "special", "full-check demo special", "full-check")[0] == 0


@pytest.mark.parametrize(
    ("parts", "listed", "has", "failure"),
    [
        ("plain", "", "", "demo special ran in no part"),
        ("special", "", "", "demo panics ran in no part"),
        ("plain", "corpus demo special", "corpus", "demo special ran in no part"),
        ("plain", "full-check demo special", "full-check", "demo special ran in no part"),
        ("plain special", "gpu demo special", "", "needing gpu, but ran without"),
        ("plain special", "gpu demo gone", "", "demo gone is listed, but there is no such test"),
        ("plain", "luck demo special", "", "expected NEEDS TARGET TEST"),
    ],
)
def test_it_fails(crate, parts, listed, has, failure):
    status, said = check(crate, parts, listed, has)
    assert status == 1 and failure in said
