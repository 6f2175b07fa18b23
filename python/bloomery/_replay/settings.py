"""The keys of a model's config that an engine may have got wrong, and the model under each."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .loading import Model
from .wire import Message

# Keys that only name things, or serve training or generation.
IRRELEVANT = re.compile(
    r"^_|^(architectures|auto_map|dtype|model_type|transformers_version|use_cache|return_dict)$"
    r"|^(output_|tie_|is_encoder_decoder|problem_type|id2label|label2id|task_specific|summary_)"
    r"|drop|token_ids?$|tokens$|init|loss|jitter|checkpointing|chunk_size_feed_forward|^use_mamba"
)
KEPT_MODELS = 8


@dataclass(frozen=True)
class Setting:
    path: tuple[str, ...]
    value: Any
    # The default of the config's class, or the value itself if that has none.
    default: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)


def fields(config: Any) -> dict[str, Any] | None:
    if isinstance(config, dict):
        return config
    return vars(config) if hasattr(config, "to_diff_dict") else None


def settings_of(config: Any, default: Any = None, path: tuple[str, ...] = ()) -> Iterator[Setting]:
    if not isinstance(config, dict):
        try:
            default = type(config)()
        except Exception:  # Some classes have no defaults, and say so with errors of any type.
            default = None
    defaults = fields(default) or {}
    for key, value in (fields(config) or {}).items():
        if not isinstance(key, str) or IRRELEVANT.search(key):
            continue
        if fields(value) is not None:
            yield from settings_of(value, defaults.get(key), (*path, key))
        else:
            yield Setting((*path, key), value, defaults.get(key, value))


class Variants:
    """Builds the model anew under the config edits of a replay."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.built: dict[str, Model] = {}
        self.sizes: dict[tuple[str, ...], bool] = {}

    @cached_property
    def settings(self) -> list[Setting]:
        return [] if self.model.config is None else list(settings_of(self.model.config))

    def under(self, edits: Sequence[Message]) -> Model:
        changes = [edit for edit in edits if edit["do"] == "config"]
        if not changes:
            return self.model
        key = json.dumps(changes)
        if key not in self.built:
            config = copy.deepcopy(self.model.config)
            for change in changes:
                if not change["path"]:
                    continue
                holder: Any = fields(config)
                for name in change["path"][:-1]:
                    holder = fields(holder[name])
                holder[change["path"][-1]] = change["value"]
            if len(self.built) >= KEPT_MODELS:
                del self.built[next(iter(self.built))]
            self.built[key] = self.model.rebuilt(config)
        return self.built[key]

    def is_size(self, setting: Setting) -> bool:
        """Whether the weights' shapes follow from it. Its default may then be too large to try."""
        if setting.path not in self.sizes:
            try:
                self.under([{"do": "config", "path": setting.path, "value": 2 * setting.value}])
                self.sizes[setting.path] = False
            except Exception:  # A model refuses a size with errors of any type.
                self.sizes[setting.path] = True
        return self.sizes[setting.path]
