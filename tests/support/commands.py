"""Runs `stoker` as a real process."""

import json
import subprocess

from tests.support.stores import STOKER


def run(*arguments, input=None):
    result = subprocess.run([*STOKER, *arguments], capture_output=True, input=input)
    assert (result.returncode, result.stderr) == (0, b""), result.stderr
    return result.stdout


def data(*arguments):
    return json.loads(run(*arguments, "--json"))


def failure(*arguments):
    result = subprocess.run([*STOKER, *arguments], capture_output=True, text=True)
    assert result.returncode and "Traceback" not in result.stderr
    return result.stderr
