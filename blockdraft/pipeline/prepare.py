"""The prepare stage: sources to the target's answers, in `data/`."""

from contextlib import nullcontext
from dataclasses import dataclass

from blockdraft.config import (
    ColumnSettings,
    DraftSettings,
    FeatureSettings,
    PrepareSettings,
    PromptSettings,
    Sampling,
    given,
)
from blockdraft.console import note
from blockdraft.data.answers import Answerer
from blockdraft.data.example import Conversation, Skips
from blockdraft.data.features import Features
from blockdraft.data.prepare import Preparation
from blockdraft.data.shards import MANIFEST, Manifest
from blockdraft.data.sources import is_remote, read_source
from blockdraft.data.split import Split, split
from blockdraft.errors import refuse_changes
from blockdraft.files import digest
from blockdraft.formats.dflash import Origin
from blockdraft.model.chat import Chat, read_template
from blockdraft.model.draft_config import derive_config
from blockdraft.model.loading import load_shape, load_tokenizer
from blockdraft.pipeline.job import Job, describe

MAX_LENGTH = 4096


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

    def run(self, job: Job, share: float = 1.0) -> None:
        """Use at most `share` of the job's budget."""
        folder, prompts, sampling = job.folder / "data", self.prompts, self.sampling
        template, keep = read_template(prompts.chat_template), self.settings.answers == "keep"
        with job.budget.paused():
            shape = load_shape(self.target)
            chat = Chat(load_tokenizer(self.target), template, prompts.template_kwargs)
        taps = derive_config(shape, self.draft, 0, job.on_gpu).target_layer_ids
        examples = self._read(job, chat)

        stored = Manifest.load(folder) if (folder / MANIFEST).exists() else None
        usual = {"max_length": MAX_LENGTH, "max_new_tokens": 1024 if job.on_gpu else 128}
        usual = stored.settings if stored else usual
        max_length = min(prompts.max_length or usual["max_length"], shape.context_limit)
        max_new_tokens = prompts.max_new_tokens or usual["max_new_tokens"]
        settings = {
            "seed": sampling.seed or 0,
            "answers": self.settings.answers,
            "data": examples.digest,
            "chat_template": digest(template or chat.tokenizer.chat_template),
            "template_kwargs": prompts.template_kwargs or {},
            "max_length": max_length,
            "max_new_tokens": max_new_tokens,
            **{key: getattr(sampling, key) for key in ("temperature", "top_p", "top_k")},
        }
        if stored:
            advice = f" `blockdraft train --out {job.folder}` trains on what is prepared."
            refuse_changes(stored.settings, settings, folder, advice)
        target = job.target(self.target)
        if stored:
            was = {"target": stored.origin.target.digest}
            refuse_changes(was, {"target": target.identity.digest}, folder)

        manifest = stored or Manifest(Origin(target.identity), settings)
        manifest.origin = Origin(target.identity, template, prompts.template_kwargs)
        batch_size = self.settings.batch_size or (256 if job.on_gpu else 96)
        features = Features(target, taps, [job.folder / "features"], self.features)
        shown = {"answers": self.settings.answers, "max_length": max_length}
        if not keep:
            shown |= {"max_new_tokens": max_new_tokens, "batch_size": batch_size}
        note(f"Prepare: {describe(shown)}.")
        answerer = Answerer(
            chat, features, None if keep else sampling, max_new_tokens, max_length, batch_size
        )
        budget = job.budget.less(60 * (job.budget.minutes or 0) * (1 - share))
        Preparation(folder, manifest, examples, answerer).run(self.settings.max_prompts, budget)
        resolved = {**settings, **shown, "max_prompts": manifest.counts["prompts"]}
        named = {"target": target.identity.name, "data": self.sources}
        job.record("prepare", {**resolved, **named, "draft": given(self.draft, DraftSettings)})

    def _read(self, job: Job, chat: Chat) -> Split:
        conversations: list[Conversation] = []
        skips = Skips()
        for source in self.sources:
            note(f"Reading {source}")
            with job.budget.paused() if is_remote(source) else nullcontext():
                conversations += read_source(source, self.columns, chat.is_raw, skips)
        result = split(conversations, self.settings.answers == "keep", self.sampling.seed or 0)
        left_out = {"duplicates": result.duplicates, "with no answer": result.unanswered}
        left_out |= {f"as {reason}": count for reason, count in skips.counts.items()}
        note(
            f"Read {len(result.examples):,} prompts"
            + "".join(f"; skipped {count:,} {why}" for why, count in left_out.items() if count)
            + "."
        )
        return result
