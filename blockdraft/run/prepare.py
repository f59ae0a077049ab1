"""The prepare stage: sources to the target's answers, in `data/`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from blockdraft import ranks
from blockdraft.config import (
    DEFAULT_LENGTH,
    ColumnSettings,
    DraftSettings,
    FeatureSettings,
    PrepareSettings,
    PromptSettings,
    Sampling,
    given,
)
from blockdraft.console import note
from blockdraft.data.answers import Answerer, TargetAnswerer
from blockdraft.data.encoding import Encoder
from blockdraft.data.features import Features
from blockdraft.data.prepare import Examples, Preparation
from blockdraft.data.server import Server, ServerAnswerer
from blockdraft.data.shards import Manifest
from blockdraft.draft.config import derive_config
from blockdraft.errors import InputError, refuse_changes
from blockdraft.files import digest
from blockdraft.formats.dflash import Origin
from blockdraft.run.job import Job, describe
from blockdraft.run.start import Start
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.reading import is_remote, read_source
from blockdraft.sources.split import Split
from blockdraft.target.adapter import stop_ids_of
from blockdraft.target.chat import Chat, read_template
from blockdraft.target.identity import Identity
from blockdraft.target.loading import load_model, load_shape, load_tokenizer, locate

NEUTRAL = {"min_p": 0.0, "repetition_penalty": 1.0}  # a manifest holds only other values
READERS = 2  # rises when the same sources may give other prompts


def recognize(name: str) -> tuple[Identity, frozenset[int]]:
    """A target's identity and end tokens, without putting it on a device."""
    model = load_model(name, "auto")
    return Identity.of(locate(name, "--target"), model), stop_ids_of(model)


@dataclass(frozen=True)
class PrepareStage:
    target: str
    sources: list[str]
    columns: ColumnSettings
    prompts: PromptSettings
    sampling: Sampling
    settings: PrepareSettings
    features: FeatureSettings
    draft: DraftSettings
    start: Start | None  # says how prompts are built where the settings do not, and what to tap

    def run(self, job: Job, share: float = 1.0) -> None:
        """Use at most `share` of the job's budget."""
        folder, prompts, sampling = job.folder / "data", self.prompts, self.sampling
        template, keep = read_template(prompts.chat_template), self.settings.answers == "keep"
        if inherited := self.start and self.start.origin:
            template = template or inherited.chat_template
            if prompts.template_kwargs is None:
                prompts = replace(prompts, template_kwargs=inherited.template_kwargs)
        with job.budget.paused():
            shape = load_shape(self.target)
            chat = Chat(load_tokenizer(self.target), template, prompts.template_kwargs)
        taps = derive_config(shape, self.draft, 0, job.on_gpu).target_layer_ids
        if self.start:
            taps = self.start.shape(self.target, self.draft, job.on_gpu).target_layer_ids
        stored = Manifest.agreed_if_any(folder)
        usual = {"max_length": DEFAULT_LENGTH, "max_new_tokens": 1024 if job.on_gpu else 128}
        usual = stored.settings if stored else usual
        max_length = min(prompts.max_length or usual["max_length"], shape.context_limit)
        max_new_tokens = prompts.max_new_tokens or usual["max_new_tokens"]
        server = self._server(max_length)
        if server is None:
            job.estimate(self.target, max_length).check()
        examples = self._examples(job, chat)
        settings = {
            "seed": sampling.seed or 0,
            "answers": self.settings.answers,
            "data": examples.digest,
            "chat_template": digest(template or chat.tokenizer.chat_template),
            "template_kwargs": prompts.template_kwargs or {},
            "max_length": max_length,
            "max_new_tokens": max_new_tokens,
            **{key: getattr(sampling, key) for key in ("temperature", "top_p", "top_k")},
            **{k: getattr(sampling, k) for k in NEUTRAL if getattr(sampling, k) != NEUTRAL[k]},
        }
        is_frozen = stored is not None and self._was_read_otherwise(job, stored, examples)
        if stored:
            settings["data"] = stored.settings["data"] if is_frozen else examples.digest
            advice = " `blockdraft train` with the same --out trains on what is prepared."
            refuse_changes(NEUTRAL | stored.settings, NEUTRAL | settings, folder, advice)
        if server is None:
            target = job.target(self.target)
            identity, stop_ids = target.identity, target.stop_ids
        else:
            with job.budget.paused():
                identity, stop_ids = ranks.on_main(partial(recognize, self.target))
        if stored:
            was = {"target": stored.origin.target.digest}
            refuse_changes(was, {"target": identity.digest}, folder)

        if is_frozen:
            note(f"{folder} stays as it is: an earlier release read its sources in another way.")
            return
        manifest = stored or Manifest(Origin(identity), settings | {"readers": READERS})
        manifest.origin = Origin(identity, template, prompts.template_kwargs)
        batch_size = self.settings.batch_size or (256 if job.on_gpu else 96)
        shown = {"answers": self.settings.answers, "max_length": max_length}
        if not keep:
            shown |= {"max_new_tokens": max_new_tokens, "batch_size": batch_size}
        note(f"Prepare: {describe(shown)}.")
        room = 0 if keep else max_new_tokens
        encoder = Encoder(chat, stop_ids, max_length, room, sampling.seed or 0)
        answerer: Answerer
        if server is None:
            features = Features(target, taps, [job.folder / "features"], self.features)
            answerer = TargetAnswerer(encoder, features, sampling, batch_size)
        else:
            answerer = ServerAnswerer(encoder, *server, sampling, batch_size, shape.vocab_size)
        budget = job.budget.less(60 * (job.budget.minutes or 0) * (1 - share))
        preparation = Preparation(folder, manifest, examples, encoder, answerer, batch_size)
        preparation.run(self.settings.max_prompts, budget)
        resolved = {**settings, **shown, "max_prompts": manifest.counts["prompts"]}
        named = {"target": identity.name, "data": self.sources}
        job.record("prepare", {**resolved, **named, "draft": given(self.draft, DraftSettings)})

    def _was_read_otherwise(self, job: Job, stored: Manifest, examples: Examples) -> bool:
        """Such data cannot grow, since its order of prompts is lost, but it still trains."""
        is_older = stored.settings.get("readers", 1) < READERS
        is_same = job.recorded().get("prepare", {}).get("data") == self.sources
        return is_older and is_same and stored.settings["data"] != examples.digest

    def _server(self, max_length: int) -> tuple[Server, str] | None:
        if self.settings.server is None:
            return None
        if self.settings.answers == "keep":
            raise InputError("--server makes new answers. Drop it, or drop --answers keep.")
        server = Server.at(self.settings.server)
        return server, ranks.on_main(partial(server.model, self.settings.server_model, max_length))

    def _examples(self, job: Job, chat: Chat) -> Examples:
        splits: list[Split] = []

        def read() -> tuple[int, str]:
            skips, keep = Skips(), self.settings.answers == "keep"
            split = Split(self._conversations(job, chat, skips), keep, self.sampling.seed or 0)
            note(skips.summary(split.summary()))
            splits.append(split)
            return split.size, split.digest

        return Examples(*ranks.on_main(read), next(iter(splits), None))

    def _conversations(self, job: Job, chat: Chat, skips: Skips) -> Iterator[Conversation]:
        for source in self.sources:
            note(f"Reading {source}")
            with job.budget.paused() if is_remote(source) else nullcontext():
                yield from read_source(source, self.columns, chat.is_raw, skips)
