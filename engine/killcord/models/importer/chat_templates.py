"""Finds a checkpoint's chat templates, which transformers has kept in several places over time."""

from pathlib import PurePosixPath

import msgspec

from killcord.models.importer.checkpoint import NAMED_TEMPLATES_FOLDER, Checkpoint


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Holder(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def read_chat_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """The templates by name, "default" being the usual one. Later places win."""
    templates = {}
    for file in ("chat_template.json", "tokenizer_config.json"):
        match checkpoint.read_json(file, _Holder).chat_template:
            case str(template):
                templates["default"] = template
            case list(named):
                templates |= {it.name: it.template for it in named}
    for file in checkpoint.settings_files:
        if file == "chat_template.jinja":
            templates["default"] = checkpoint.read_text(file)
        elif file.startswith(NAMED_TEMPLATES_FOLDER):
            templates[PurePosixPath(file).stem] = checkpoint.read_text(file)
    return templates
