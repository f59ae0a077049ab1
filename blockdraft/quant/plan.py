"""Which of a draft's linear layers compute in which format, and on what."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from blockdraft.config import LOW_PRECISIONS, Library, Precision, QuantSettings
from blockdraft.errors import InputError
from blockdraft.quant.emulation import Emulation, Format
from blockdraft.quant.kernels import capability_of, load_kernel, pick_library
from blockdraft.quant.linear import QuantizedLinear, Treatment
from blockdraft.quant.storage import fits_nvfp4

FEATURE_PROJECTION = "fc"
# The formats of the layers' projections, and of the one that reads the target's features.
FORMATS: dict[Precision, tuple[Format, Format]] = {
    "fp8": ("fp8", "fp8"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "nvfp4": ("nvfp4", "fp8"),
    "fp8-nvfp4": ("fp8", "fp8"),
}


def projections(draft: nn.Module) -> dict[str, nn.Linear]:
    """Those of attention and the MLP. The selector's and the convolutions' are never quantized."""
    modules = draft.named_modules()
    return {name: m for name, m in modules if isinstance(m, nn.Linear) and name.endswith("_proj")}


@dataclass(frozen=True)
class QuantPlan:
    treatments: dict[str, Treatment]  # by layer name
    library: Library | None = None  # None is emulation

    @classmethod
    def of(
        cls, draft: nn.Module, precision: Precision, settings: QuantSettings, device: torch.device
    ) -> "QuantPlan":
        """Refuse what this device cannot run. `draft` needs only its shapes."""
        if precision not in FORMATS:
            if settings != QuantSettings():
                raise InputError(
                    "--emulate, --kernels and the --unquantized flags do nothing with --precision "
                    f"{precision}. Remove them, or choose {', '.join(LOW_PRECISIONS)}."
                )
            return cls({})
        inner, first = FORMATS[precision]
        library = None
        if not settings.emulate:
            library = pick_library(inner, capability_of(device), settings.kernels)

        def treatment(format: Format, **options: bool) -> Treatment:
            kernel = load_kernel(library, format, device) if library else None
            return Treatment(Emulation(format), kernel, **options)

        # A few tokens' features are hundreds of times larger than the others'.
        treatments = {FEATURE_PROJECTION: treatment(first, levelled=True)}
        for name, layer in projections(draft).items():
            is_stored = precision == "fp8-nvfp4" and fits_nvfp4(layer.weight)
            treatments[name] = treatment(inner, stored_as_nvfp4=is_stored)
        names = list(treatments)
        for pattern in settings.unquantized_layers or ():
            matches = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
            if not matches:
                raise InputError(
                    f"--unquantized-layers {pattern} matches no layer. "
                    f"Give a name or a part of one, such as fc, down_proj or {names[-1]}."
                )
            treatments = {name: each for name, each in treatments.items() if name not in matches}
        if not treatments:
            raise InputError("--unquantized-layers names every layer. Name fewer.")
        return cls(treatments, library)

    def apply(self, draft: nn.Module) -> None:
        for name, treatment in self.treatments.items():
            layer = draft.get_submodule(name)
            assert isinstance(layer, nn.Linear)
            draft.set_submodule(name, QuantizedLinear(layer, treatment))

    def share(self, draft: nn.Module) -> float:
        """Of the matmul work in the draft's layers, by their weights."""
        layers = draft.get_submodule("layers").named_modules(prefix="layers")
        sizes = {n: m.in_features * m.out_features for n, m in layers if isinstance(m, nn.Linear)}
        return sum(sizes.get(name, 0) for name in self.treatments) / sum(sizes.values())

    def describe(self, draft: nn.Module) -> str:
        """Each format's layers, with full names only where the draft's layers differ."""
        groups: dict[str, list[str]] = {}
        for name in (FEATURE_PROJECTION, *projections(draft)):
            groups.setdefault(str(self.treatments.get(name, "unquantized")), []).append(name)
        depth, parts = len(list(draft.get_submodule("layers").children())), []
        for label, names in groups.items():
            kinds = [name.rpartition(".")[2] for name in names]
            pairs = zip(names, kinds, strict=True)
            shown = (kind if kinds.count(kind) == depth else name for name, kind in pairs)
            parts.append(f"{', '.join(dict.fromkeys(shown))}: {label}")
        means = f"On real kernels of {self.library}" if self.library else "Emulated"
        share = f"{self.share(draft):.0%} of the layers' matmul work"
        return f"{means}, for {share}. {'; '.join(parts)}."
