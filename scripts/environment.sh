# Sourced by the other scripts: makes the virtual environment on first use, and enters it.
cd "$(dirname "$0")/.."
# The install compiles no bytecode, since most modules are never imported. So Python must be free to keep what it
# compiles. Many containers forbid that, and then every process takes three times as long to import torch.
unset PYTHONDONTWRITEBYTECODE
venv=${TURNOUT_VENV:-.venv}
if ! cmp -s pyproject.toml "$venv/installed.toml"; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --editable ".[test]"
    cp pyproject.toml "$venv/installed.toml"
fi
PATH=$(cd "$venv/bin" && pwd):$PATH
