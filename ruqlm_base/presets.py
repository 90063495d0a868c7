"""The named model sizes, kept here so that a command can refuse a mistyped one before it loads torch."""

from .errors import RuqLMError

# The architecture, width, layers and heads. Every other field has its architecture's default.
PRESETS = {
    "ruq-0.7m": ("ruqlm", 64, 4, 2),
    "ruq-2m": ("ruqlm", 128, 4, 2),
    "ruq-5m": ("ruqlm", 256, 4, 4),
    "ruq-14m": ("ruqlm", 384, 6, 6),
    "ruq-30m": ("ruqlm", 512, 8, 8),
    "nano-1m": ("nanoslm", 128, 4, 4),
}


def check_presets(*names: str | None) -> None:
    for name in names:
        if name is not None and name not in PRESETS:
            raise RuqLMError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
