"""Find what a test needs, or skip it. Under `.ci/run` a skip is a failure."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest


def need_program(name):
    path = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if not path:
        pytest.skip(f"{name} is not installed")
    return path


def need_module(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


def need_python36():
    path = os.environ.get("CLUSTERCONSOLE_PYTHON36") or shutil.which("python3.6")
    if not path:
        pytest.skip("set CLUSTERCONSOLE_PYTHON36 to a Python 3.6")
    return path


def need_namespaces():
    if subprocess.run([need_program("unshare"), "-npf", "true"], capture_output=True).returncode:
        pytest.skip("making namespaces needs root")


def need_shared(path=""):
    """A path in the folder of recorded cases and samples, which is not part of this repository."""
    if not os.environ.get("CLUSTERCONSOLE_SHARED"):
        pytest.skip("CLUSTERCONSOLE_SHARED is not set")
    return Path(os.environ["CLUSTERCONSOLE_SHARED"]) / path
