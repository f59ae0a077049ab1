"""What each part of a draft is for.

A module lists its parts' roles in `ROLES`. Initialization, the optimizer, quantization and exports
go by role, so none of them knows a parameter's name.
"""

from enum import Enum, auto


class Role(Enum):
    FEATURE_PROJECTION = auto()  # from the target's features to the draft's width
    PROJECTION = auto()  # inside attention or the MLP
    OUTPUT_PROJECTION = auto()  # adds to the residual stream
    NORM = auto()
    KERNEL = auto()  # the fixed part of a convolution's kernel
    KERNEL_PROJECTION = auto()  # gives the part of the kernel that depends on the input
    HEAD_PROJECTION = auto()  # reads the draft's final states
    QUERY_CODEBOOK = auto()  # a row for each token that may come before a guess
    KEY_CODEBOOK = auto()  # a row for each token that may be guessed


LAYER_PROJECTIONS = (Role.PROJECTION, Role.OUTPUT_PROJECTION)
CODEBOOKS = (Role.QUERY_CODEBOOK, Role.KEY_CODEBOOK)
