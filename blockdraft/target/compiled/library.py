"""Compile the kernels with the machine's C++ compiler, once, and call them through ctypes.

They include no header of torch, so they compile in seconds. torch's own extension builder is not
used, since it needs ninja on the path.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from ctypes import CDLL, POINTER, Structure, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

from blockdraft.console import note
from blockdraft.errors import first_line
from blockdraft.files import atomic, digest

SOURCES = Path(__file__).parent
SWITCH = "BLOCKDRAFT_COMPILE"
FLAGS = ["-O3", "-std=c++17", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
INSTRUCTIONS = {  # by torch's name for what the CPU has
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
}


class CompileError(Exception):
    pass


class Matrix(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("is_half", c_int64),
    )


class Span(Structure):
    _fields_ = (
        ("slots", c_void_p),
        ("positions", c_void_p),
        ("ancestors", c_void_p),
        ("batch", c_int64),
        ("width", c_int64),
    )


class Heads(Structure):
    _fields_ = (
        ("count", c_int64),
        ("kv_count", c_int64),
        ("dim", c_int64),
        ("window", c_int64),
        ("scaling", c_float),
    )


class Cache(Structure):
    _fields_ = (("keys", c_void_p), ("values", c_void_p), ("capacity", c_int64))


class Layer(Structure):
    _fields_ = (
        ("qkv", Matrix),
        ("out", Matrix),
        ("gate_up", Matrix),
        ("down", Matrix),
        ("heads", Heads),
        ("attention_norm", c_void_p),
        ("mlp_norm", c_void_p),
        ("qk_norm", c_void_p),
        ("eps", c_float),
    )


class Pass(Structure):
    _fields_ = (
        ("span", Span),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("states", c_void_p),
        ("inputs", c_void_p),
        ("outputs", c_void_p),
    )


def address(tensor: torch.Tensor | None) -> int:
    """The caller keeps the tensor alive for as long as a kernel may use it."""
    if tensor is None:
        return 0
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


def kernels() -> CDLL | None:
    """None where they are switched off, or cannot be had on this machine."""
    instructions = torch.backends.cpu.get_cpu_capability()
    if os.environ.get(SWITCH) == "0" or sys.platform != "linux" or instructions not in INSTRUCTIONS:
        return None
    return load(os.environ.get("CXX") or "g++", instructions)


@cache
def load(compiler: str, instructions: str) -> CDLL | None:
    flags = [*FLAGS, *INSTRUCTIONS[instructions]]
    texts = [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    name = digest(compiler, flags, texts, platform.libc_ver())  # containers may share the folder
    path = user_cache_path("blockdraft") / f"kernels-{name}.so"
    try:
        if not path.exists():
            build(compiler, flags, path)
        library = CDLL(str(path))
    except (OSError, CompileError) as error:
        note(
            f"The CPU kernels are not available ({first_line(error)}), so the target runs on "
            f"torch's slower ones. Name a C++ compiler in CXX, or set {SWITCH}=0."
        )
        return None
    library.linear.argtypes = POINTER(Matrix), c_void_p, c_int64, c_void_p, c_int
    library.layer.argtypes = POINTER(Layer), POINTER(Pass), POINTER(Cache), c_int
    return library


def build(compiler: str, flags: list[str], path: Path) -> None:
    command = shlex.split(compiler)
    if shutil.which(command[0]) is None:
        raise CompileError(f"{command[0]} is not installed")
    with atomic(path) as scratch:
        command += [*flags, str(SOURCES / "kernels.cpp"), "-o", str(scratch)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise CompileError(errors[0] if errors else f"{compiler} failed")
