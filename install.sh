#!/bin/sh
# Install blockdraft into .venv (or $VENV) with the torch build that suits this machine.
# With --dev, add what the tests and linters need.
set -eu

source=$(cd "$(dirname "$0")" && pwd)
venv=${VENV:-$source/.venv}
python=$venv/bin/python

case "${1:-}" in
"" | --dev) ;;
*) echo "install.sh: unknown option $1. The only option is --dev." >&2 && exit 2 ;;
esac
if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "install.sh: blockdraft needs Python 3.11 or later. Name one in PYTHON." >&2
    exit 2
fi
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"

install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }
has_gpu() { nvidia-smi -L >/dev/null 2>&1 || [ -e /dev/kfd ]; }

# On Linux a plain `pip install torch` takes gigabytes of CUDA, whatever the machine has.
tested=2.13.0 # by every run of CI
install_torch() {
    if ! has_gpu && install "torch==$tested+cpu" 2>/dev/null; then
        return
    fi
    install uv
    # A driver's CUDA may have no build of that release, but one of an earlier.
    "$python" -m uv pip install --python "$python" --torch-backend auto "torch>=2.11,<=$tested" && return
    echo "install.sh: no build for this machine was found, so pip takes its default one." >&2
    install "torch==$tested"
}

echo "Installing torch" >&2
"$python" -m pip show --quiet torch 2>/dev/null || install_torch
echo "Installing blockdraft" >&2
if [ "${1:-}" = --dev ]; then
    install --editable "$source[dev]"
    install --no-deps "dflash==0.1.0" # the tests' reference; it pins an older transformers
    # It cannot be imported without CUDA, so it stays off the path, and the tests read its source.
    install --no-deps --upgrade --target "$venv/reference" "transformer-engine==2.21.0"
    # Their loaders check the exports, in processes of their own. SGLang has wheels for Linux only.
    install --no-deps --upgrade --target "$venv/reference" "speculators==0.9.0"
    [ "$(uname)" != Linux ] || install --no-deps --upgrade --target "$venv/reference" "sglang==1.0.1"
    # llama.cpp's converter, which needs no build, and the one package that only it imports.
    install --no-deps --upgrade --target "$venv/reference" "sentencepiece>=0.2,<0.3"
    "$source/.ci/unpack-llama-cpp" "$python" "$venv/reference/llama.cpp" \
        convert_hf_to_gguf.py conversion gguf-py
else
    install "$source"
fi
