"""The imports that the server of forked.py makes once, for all the processes that it forks."""

import gc

import accelerate.commands.launch  # noqa: F401
import pandas  # noqa: F401
import torch
import transformers.models.llama.modeling_llama  # noqa: F401

from blockdraft import cli, commands  # noqa: F401
from blockdraft.train.backends import import_deepspeed

import_deepspeed(torch.device("cpu"))
gc.freeze()  # or a collection in a fork would copy every page that it shares with the server
