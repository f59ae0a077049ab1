#!/bin/sh
# Every GPU test and benchmark, on random weights and with no download.
set -eu
cd "$(dirname "$0")/.."
export PYTHONPATH=. HF_HUB_OFFLINE=1

# Without the other tests' fixtures, these need no package beyond the trainer's own.
python -m pytest -o addopts=--import-mode=importlib --confcutdir tests/gpu tests/gpu
python train/throughput.py
python train/precision_speed.py
python eval/decode_speed.py
