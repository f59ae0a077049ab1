#!/bin/sh
# Serve a draft in llama.cpp: inference/with_llama_cpp.sh TARGET.gguf DRAFT [flags of llama-server]
set -eu
target=${1:?name the target in GGUF} draft=${2:?name the draft}
shift 2

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
blockdraft export --draft "$draft" --format gguf --out "$scratch/draft.gguf" >/dev/null
# draft-dflash runs DSpark too, and llama.cpp lowers the count of guesses to the draft's own.
llama-server -m "$target" -md "$scratch/draft.gguf" --spec-type draft-dflash --spec-draft-n-max 16 \
    --metrics "$@"
