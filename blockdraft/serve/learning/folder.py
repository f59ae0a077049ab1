"""The folder of `--learn`: what it holds from earlier, and what a server may start with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from blockdraft.config import DEFAULT_LEARN_GB, DraftSettings
from blockdraft.console import note
from blockdraft.data.shards import SERVED, Manifest
from blockdraft.draft.config import derive_config, spare_token
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin
from blockdraft.formats.reading import locate_draft
from blockdraft.inference.models import Models
from blockdraft.run.folder import RunFolder
from blockdraft.sources.files.text_files import has_bad_byte
from blockdraft.target.chat import Chat
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.state import Recipe, Setup


@dataclass(frozen=True)
class LearningFolder:
    run: RunFolder
    manifest: Manifest | None
    checkpoint: Checkpoint | None
    init: str | None  # the draft that learning starts from, or has started from
    allow_pickle: bool  # for that draft

    @property
    def draft(self) -> str | None:
        """The one to serve first."""
        return str(self.run.draft) if self.run.has_draft() else self.init

    @property
    def target(self) -> str | None:
        return self.manifest.origin.target.name if self.manifest else None

    def completed(self, chat: Chat) -> Chat:
        """The folder remembers the template and its variables, as its draft will."""
        return self.manifest.origin.complete(chat) if self.manifest else chat

    def manifest_for(self, models: Models) -> Manifest:
        """The stored one, if it is of this target, or else an empty one."""
        identity = models.target.identity
        origin = Origin(identity, models.chat.template, models.chat.variables)
        if self.manifest is None:
            limit = models.target.shape.context_limit
            settings = {"answers": SERVED, "data": SERVED, "max_length": limit}
            return Manifest(origin, settings | {"max_new_tokens": limit})
        if self.manifest.origin.target.digest != identity.digest:
            raise InputError(
                f"{self.run.path} holds the answers of other weights ({self.target}) than "
                f"{identity.name} has. Give --learn another folder."
            )
        return replace(self.manifest, origin=origin)

    def settle_budget(self, asked_gb: float | None, precision: str) -> float:
        """A start that forgot the budget or the precision would delete features."""
        stored = self.run.recorded("learn")
        has_answers = self.manifest is not None and bool(self.manifest.shards)
        if has_answers and stored.get("precision", precision) != precision:
            raise InputError(
                f"{self.run.path} has features in another precision. "
                f"Give --precision {stored['precision']}, or give --learn another folder."
            )
        budget_gb = asked_gb or stored.get("gb") or DEFAULT_LEARN_GB
        if has_answers and budget_gb < stored.get("gb", 0):
            note(f"The budget falls to {budget_gb:g} GB, so the oldest data beyond it is deleted.")
        return budget_gb

    def setup_for(self, models: Models) -> Setup:
        """The checkpoint's, or else the device's defaults, as in `blockdraft run`."""
        if self.checkpoint is not None:
            return self.checkpoint.state.setup
        on_gpu = models.target.device.type == "cuda"
        recipe = Recipe.default(on_gpu)
        if models.draft is not None:
            config = replace(models.draft.config, num_target_layers=models.target.shape.layers)
            return Setup(config, recipe.for_adapting(), self.init)
        shape = models.target.shape
        mask = spare_token(models.chat.tokenizer, shape.vocab_size)
        return Setup(derive_config(shape, DraftSettings(), mask, on_gpu), recipe)


@contextmanager
def hold_folder(name: str, draft: str | None, allow_pickle: bool) -> Iterator[LearningFolder]:
    """Lock it, and refuse it if learning would overwrite or mix with what it holds."""
    run = RunFolder(Path(name).expanduser())
    if not name or has_bad_byte(str(run.path)):
        raise InputError(f"The name {name!r} is empty or not UTF-8. Give --learn another folder.")
    with ExitStack() as stack:
        try:
            is_new = not run.path.exists()
            stack.enter_context(run.lock())
            if is_new:
                run.path.chmod(0o700)  # it will hold users' prompts
            found = read_folder(run, draft, allow_pickle)
        except InputError as error:  # a run folder is known by the flag of `blockdraft run`
            raise InputError(str(error).replace("--out", "--learn")) from error
        yield found


def read_folder(run: RunFolder, draft: str | None, allow_pickle: bool) -> LearningFolder:
    manifest = run.manifest()
    if manifest is None or not manifest.is_served:
        refuse_other_work(run)
    if manifest is not None:
        manifest.check_shards(run.data)
    checkpoint = run.last_checkpoint()
    run.claim_training_outputs(checkpoint)
    run.claim_report()

    init = None if draft is None else locate_draft(draft, "--draft")
    if init == str(run.draft.resolve()):
        init = None
    if checkpoint is None:
        init = init or run.recorded("train").get("init")
        return LearningFolder(run, manifest, None, init, allow_pickle)
    stored = checkpoint.state.setup.init
    if init not in (None, stored):
        raise InputError(
            f"{run.path} has learned from {stored or 'no draft'}, not from {draft}. "
            "Remove --draft, or give --learn another folder."
        )
    return LearningFolder(run, manifest, checkpoint, stored, allow_pickle)


def refuse_other_work(run: RunFolder) -> None:
    for path in (run.path / "run.json", run.data, run.features, run.checkpoints, run.draft):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise InputError(
                f"{path} was not written by a server that learns. Give --learn a new folder. "
                "To build on a run, name its draft as --draft and its folder as --corpus."
            )
