#!/usr/bin/env bash
# Installs the committed tree in each way that a user might, outside the checkout, and trains with the result.
set -euo pipefail
python=$("${1:-python3}" -c 'import sys; print(sys.executable)')
repository=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset CC CXX PYTHONPATH
export FUNCRNN_CACHE_DIR="$scratch/cache"

git clone -q "$repository" source
"$python" -m venv env

# A machine with no compiler, assembler, linker, make or CMake: pip needs only these programs.
mkdir bare
for program in git sh uname; do ln -s "$(command -v $program)" bare/; done

check() { # what to install, and what installed_check.py is to expect
  echo "Installing $1"
  env/bin/python -m pip uninstall -qq -y funcrnn
  env/bin/python -m pip install -q --no-compile "$1"
  env/bin/python source/tests/installed_check.py "$2"
}

echo "With this machine's compiler, as on a new machine, make demo"
make -s -C source demo PYTHON="$python" DEMO_STEPS=20
source/.venv/bin/python source/tests/installed_check.py native

echo "A wheel that is built from the source archive, on a machine with no compiler"
source/.venv/bin/python -m pip install -q build
source/.venv/bin/python -m build -o dist source >build.log || { cat build.log; exit 1; }
"$python" -m zipfile -l dist/*.whl | grep funcrnn/py.typed
PATH="$scratch/bare" check "$(echo dist/*.whl)[compiler]" native

echo "A git URL, on a machine with no compiler"
PATH="$scratch/bare" check "git+file://$scratch/source" native

echo "Sources that no compiler can build"
git clone -q source broken
for file in broken/funcrnn/engine/runtime/native/*.h; do echo '#error a fault was planted' >"$file"; done
check ./broken "a fault was planted"
echo "Every install trains."
