"""How .ci/run and tools/full-check run their parts."""

import re
import subprocess
from pathlib import Path

PARTS = Path(__file__).resolve().parents[1] / "ci/parts.sh"
SCRIPT = f"""
set -euo pipefail
source "{PARTS}"
parts=(bad good)
part_bad() {{ false | cat; echo carried on; }}
part_good() {{ echo fine; }}
run_parts logs "$@"
"""


def run(folder, *names):
    command = ["bash", "-c", SCRIPT, "run", *names]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_a_failed_command_ends_its_part_and_fails_the_run_but_later_parts_run(tmp_path):
    done = run(tmp_path)
    assert done.returncode == 1 and "carried on" not in done.stdout
    assert re.search(r"\nbad +FAILED +\d+ s\ngood +ok +\d+ s\ntotal +\d+ s\n$", done.stdout)


def test_a_part_runs_alone(tmp_path):
    assert run(tmp_path, "good").returncode == 0
    assert [log.read_text() for log in (tmp_path / "logs").iterdir()] == ["fine\n"]


def test_a_whole_run_forgets_older_logs(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/old.log").touch()
    run(tmp_path)
    assert not (tmp_path / "logs/old.log").exists()


def test_an_unknown_part_is_refused_before_any_runs(tmp_path):
    done = run(tmp_path, "good", "goo")
    assert (done.returncode, done.stdout) == (2, "") and "the parts are bad good" in done.stderr
