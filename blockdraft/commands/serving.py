"""`serve`: the target behind the OpenAI API."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from blockdraft import ranks
from blockdraft.commands.drafts import load_models
from blockdraft.config import (
    DEFAULT_TARGET,
    Options,
    PromptSettings,
    ServeSettings,
    Speculation,
    TargetSettings,
)
from blockdraft.console import note, working
from blockdraft.data.transport import KEY_VARIABLE
from blockdraft.errors import InputError
from blockdraft.inference.models import Models
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.run.corpus import open_domains
from blockdraft.serve.access import Access
from blockdraft.serve.learning.assembly import learning, measure_coming_draft, open_training
from blockdraft.serve.learning.folder import hold_folder
from blockdraft.serve.listening import Address
from blockdraft.serve.live import LiveModels
from blockdraft.serve.parsing import AnswerFormat
from blockdraft.serve.scheduler import Scheduler
from blockdraft.target.chat import Refused
from blockdraft.target.loading import load_config

if TYPE_CHECKING:
    from blockdraft.serve.prompts import ServedModel

EXTRA = ("fastapi", "pydantic", "uvicorn")


def serve(options: Options, started: float) -> int:
    settings = options[ServeSettings]
    check_setup()
    key = read_key()
    with ExitStack() as stack:
        address = Address.take(settings.host, settings.port, bool(key))
        stack.callback(address.close)
        if settings.learn is None:
            live = load_live_models(with_target(options), settings.draft)
            scheduler = stack.enter_context(make_scheduler(live, settings.max_queue))
        else:
            live, scheduler = start_learning(options, settings.learn, stack)
        model = served_model(options, live.models, scheduler.capacity)
        answer_requests(settings, model, scheduler, address, key)
    return 1 if scheduler.has_failed else 0


def load_live_models(options: Options, draft: str | None) -> LiveModels:
    settings = options[ServeSettings]
    cache_bytes = round(settings.prefix_cache_gb * 1e9)
    prefix_cache = PrefixCache(cache_bytes) if cache_bytes else None
    nodes = options[Speculation].tree_nodes
    return LiveModels(load_models(options, draft), settings.batch_size, prefix_cache, nodes)


def make_scheduler(live: LiveModels, max_queue: int) -> Scheduler:
    with working("Measuring this machine"):
        scheduler = Scheduler(live.engine(), max_queue)
    if (prefix_cache := live.prefix_cache) is not None:
        size = scheduler.metrics.gauge("prefix_cache_bytes", "Memory of the prefix cache")
        size.set_function(lambda: prefix_cache.nbytes)
    return scheduler


def start_learning(options: Options, name: str, stack: ExitStack) -> tuple[LiveModels, Scheduler]:
    """The scheduler and the learner run, and the folder is held, until the stack closes."""
    settings = options[ServeSettings]
    loading = options[TargetSettings]
    corpus = options[Speculation].corpus
    folder = stack.enter_context(hold_folder(name, settings.draft, loading.allow_pickle))
    live = load_live_models(with_target(options, folder.target), folder.draft)
    live.models.chat = folder.completed(live.models.chat)
    training = open_training(folder, live.models, loading.precision, settings.learn_gb)
    live.trace_taps = training.features.taps
    if live.nodes is None:
        measure_coming_draft(live.models, training.state.setup)
    scheduler = make_scheduler(live, settings.max_queue)
    others = [] if corpus is None else open_domains(corpus)
    stack.enter_context(learning(training, others, live, scheduler))
    return live, scheduler


def check_setup() -> None:
    if not all(map(find_spec, EXTRA)):
        raise InputError("serve needs FastAPI and uvicorn. Run `pip install 'blockdraft[serve]'`.")
    if ranks.count() > 1:
        raise InputError("serve needs one process. Start without `accelerate launch`.")


def read_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"A header cannot hold {KEY_VARIABLE}. Write it in printable ASCII.")
    return key


def with_target(options: Options, stored: str | None = None) -> Options:
    """Without --target it is that of --learn, or else of the draft or corpus, or the default."""
    is_named = stored is None and (options[ServeSettings].draft or options[Speculation].corpus)
    if options[TargetSettings].target or is_named:
        return options
    target = replace(options[TargetSettings], target=stored or DEFAULT_TARGET)
    return Options([*options.groups.values(), target], options.from_file)


def served_model(options: Options, models: Models, max_choices: int) -> "ServedModel":
    from blockdraft.serve.prompts import ServedModel

    target = models.target
    limits = options[PromptSettings]
    name = options[ServeSettings].model_name or options[TargetSettings].target
    # A broken template is refused now, and not in every request.
    with suppress(Refused):
        models.chat.prompt_ids([{"role": "user", "content": "Hello"}])
    return ServedModel(
        name=name or target.identity.name,
        chat=models.chat,
        answer_format=AnswerFormat.of(models.chat, load_config(target.identity.name)),
        stop_ids=target.stop_ids,
        vocab_size=target.shape.vocab_size,
        max_length=models.max_length(limits.max_length),
        max_new_tokens=limits.max_new_tokens,
        max_choices=max_choices,
    )


def answer_requests(
    settings: ServeSettings, model: "ServedModel", scheduler: Scheduler, address: Address, key: str
) -> None:
    """Until a signal comes or the engine fails, and the open requests are finished."""
    from blockdraft.serve.app import make_app
    from blockdraft.serve.running import run_until_stopped

    hosts = (settings.host, *(settings.allow_host or ()))
    access = Access(key, address.is_local, hosts, tuple(settings.allow_origin or ()))
    app = make_app(model, scheduler, access, round(settings.max_body_mb * 1e6))
    note(f"The model is {model.name}, with a context of {model.max_length:,} tokens.")
    run_until_stopped(app, address, scheduler, settings.drain_seconds)
