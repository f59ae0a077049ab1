"""The draft that --init names, and what a run inherits from it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from blockdraft.config import DraftSettings, flag, given
from blockdraft.draft.config import DraftConfig, check_shapes, other_target, with_architecture
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin
from blockdraft.formats.reading import locate_draft, read_config
from blockdraft.target.adapter import Target
from blockdraft.target.loading import load_shape


@dataclass(frozen=True)
class Start:
    name: str  # an absolute path, or a hub name
    config: DraftConfig
    origin: Origin | None

    @classmethod
    def read(cls, name: str, out: str) -> "Start":
        located = locate_draft(name, "--init")
        if Path(located) == (Path(out).expanduser() / "draft").resolve():
            raise InputError(f"This run would overwrite its --init, {name}. Choose another --out.")
        return cls(located, *read_config(name, "--init"))

    def target(self) -> str:
        if self.origin is None:
            raise InputError(f"The draft {self.name} does not name its target. Give --target.")
        return self.origin.target.name

    def check_learned(self, target: Target) -> None:
        own, other = self.origin and self.origin.target, target.identity
        if own and own.differs(other) and not own.is_related(other):
            raise other_target(self.name, other.name, f"it learned the weights of {own.name}")

    def shape(self, target: str, asked: DraftSettings, on_gpu: bool) -> DraftConfig:
        """The draft's own, but for a new block size or the upgrade to DFlash2."""
        config, shape = self.config, load_shape(target)
        check_shapes(self.name, config, target, shape)
        if asked.architecture and config.head is None:
            config = with_architecture(config, asked.architecture, on_gpu)
        block_size = asked.block_size or config.block_size
        config = replace(config, block_size=block_size, num_target_layers=shape.layers)
        own = asdict(config.settings())
        for key, value in given(asked, DraftSettings).items():
            if value != own[key]:
                raise InputError(
                    f"{flag(key)} is {value}, but the draft of --init has {own[key]}. Remove it."
                )
        return config
