"""Distill a block draft from a target model, and decode faster with it."""

from typing import TYPE_CHECKING, Any

from blockdraft.errors import InputError

if TYPE_CHECKING:
    from blockdraft.inference.custom_generate import with_draft
    from blockdraft.speculator import Speculator

__all__ = ["InputError", "Speculator", "with_draft"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for torch.
    if name == "Speculator":
        from blockdraft.speculator import Speculator

        return Speculator
    if name == "with_draft":
        from blockdraft.inference.custom_generate import with_draft

        return with_draft
    raise AttributeError(f"module 'blockdraft' has no attribute {name!r}")
