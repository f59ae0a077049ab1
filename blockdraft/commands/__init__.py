"""What each command does with its settings, and what it prints."""

from blockdraft.commands.comparison import compare
from blockdraft.commands.diagnosis import doctor
from blockdraft.commands.drafts import export, generate
from blockdraft.commands.evaluation import check, evaluate, report
from blockdraft.commands.forecasting import forecast
from blockdraft.commands.serving import serve
from blockdraft.commands.sources import inspect
from blockdraft.commands.training import prepare, run, train

__all__ = [
    "check",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "forecast",
    "generate",
    "inspect",
    "prepare",
    "report",
    "run",
    "serve",
    "train",
]
