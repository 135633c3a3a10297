# Sourced by the other scripts: makes the virtual environment on first use, and enters it.
cd "$(dirname "$0")/.."
venv=${TURNOUT_VENV:-.venv}
if ! cmp -s pyproject.toml "$venv/installed.toml"; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --editable ".[test]"
    cp pyproject.toml "$venv/installed.toml"
fi
PATH=$(cd "$venv/bin" && pwd):$PATH
