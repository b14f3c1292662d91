"""Runs a test module as a script, in a process in which Triton compiles its kernels."""

import json
import os
import subprocess
import sys


def findings_of(script):
    """What it prints last, as JSON."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])
