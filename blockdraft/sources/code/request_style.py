"""How source code is turned into requests: what the target can take, and what the user asked."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockdraft.config import CodeRequests, CodeSettings
from blockdraft.errors import InputError, first_line
from blockdraft.files import digest
from blockdraft.sources.code.templates import (
    CHAT_KINDS,
    COMMIT_PLACEHOLDERS,
    RAW_KINDS,
    Kind,
    parse_templates,
    placeholders,
)
from blockdraft.sources.files.text_files import open_text
from blockdraft.target.chat import Chat

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
MAX_TEMPLATES_LENGTH = 2**20  # characters


def read_templates(settings: CodeSettings) -> tuple[str, ...]:
    name = settings.request_templates
    if name is None:
        return ()
    path = Path(name).expanduser()
    try:
        with open_text(path) as file:
            text = file.read(MAX_TEMPLATES_LENGTH + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read --request-templates {name}: {first_line(error)}. Name a YAML file."
        ) from error
    if len(text) > MAX_TEMPLATES_LENGTH:
        raise InputError(f"{name} has over {MAX_TEMPLATES_LENGTH:,} characters. Shorten it.")
    return parse_templates(path, text)


@dataclass(frozen=True)
class RequestStyle:
    raw: bool = False  # the target has no chat template
    code_requests: CodeRequests = "auto"
    system_prompt: str | None = None
    templates: tuple[str, ...] = ()  # the user's, in place of ours
    infill_share: float = 0.0
    max_code_chars: int = CodeSettings.max_code_chars

    @classmethod
    def of(
        cls, settings: CodeSettings, templates: tuple[str, ...], chat: Chat | None
    ) -> "RequestStyle":
        """Without `chat`, for a target that has a chat template and cannot fill in the middle."""
        is_short = settings.code_requests == "short"
        if templates and is_short:
            raise InputError(
                "--request-templates does not apply to short requests. "
                "Give --code-requests assistant, with a new --out."
            )
        infills = chat is not None and chat.can_infill and not is_short
        return cls(
            raw=chat is not None and chat.is_raw,
            code_requests=settings.code_requests or "auto",
            system_prompt=settings.system_prompt,
            templates=templates,
            infill_share=settings.infill_share if infills else 0.0,
            max_code_chars=settings.max_code_chars,
        )

    def is_short(self, folder: Path) -> bool:
        """The standard library stands in for any Python code, so its paths would only mislead."""
        if self.code_requests == "auto":
            return not self.templates and folder.resolve() == STANDARD_LIBRARY.resolve()
        return self.code_requests == "short"

    @property
    def kinds(self) -> tuple[Kind, ...]:
        if self.templates:
            return (Kind(1, self.templates),)
        return RAW_KINDS if self.raw else CHAT_KINDS

    @property
    def uses_commits(self) -> bool:
        templates = (each for kind in self.kinds for each in kind.templates)
        return any(placeholders(each) & COMMIT_PLACEHOLDERS for each in templates)

    def settings(self) -> dict[str, Any]:
        """As a manifest holds them."""
        return {
            "code_requests": self.code_requests,
            "system_prompt": self.system_prompt and digest(self.system_prompt),
            "request_templates": digest(self.templates) if self.templates else None,
            "infill_share": self.infill_share,
            "max_code_chars": self.max_code_chars,
        }
