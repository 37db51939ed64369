#!/usr/bin/env bash
# Installs the committed tree in each way that a user might, outside the checkout, and trains with the result.
set -euo pipefail
python=${1:-python3}
repository=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$repository" source
"$python" -m venv builder
builder/bin/pip install -q build
builder/bin/python -m build -o dist source >build.log || { cat build.log; exit 1; }
"$python" -m zipfile -l dist/*.whl | grep funcrnn/py.typed

check() { # what to install, and the path that must run
  rm -rf env
  "$python" -m venv env
  env/bin/pip install -q --no-compile --no-cache-dir "$1"
  env/bin/python source/tests/installed_check.py "$2"
}

check dist/*.whl fused
check dist/*.tar.gz fused
check "git+file://$scratch/source" fused
CXX=/no/compiler check dist/*.tar.gz scan
echo "All four installs train."
