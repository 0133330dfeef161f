import dataclasses
import re
import subprocess
import sys
from pathlib import Path

from psserver.job import Job, option

ROOT = Path(__file__).parents[1]


def test_readme_program_prints_what_it_says(daemons):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    program = program.replace("127.0.0.1:9090", daemons.ps("--model", "none").address)
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == program.rpartition("# ")[2]


def test_manual_has_every_job_flag():
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert [flag.name for flag in dataclasses.fields(Job) if f"`{option(flag.name)}`" not in manual] == []
