"""This module adds the default alias to the configs that do not name their models themselves.

The chart gives `--default-alias` to every install, whatever its configs say, so it must never refuse one or
change a name that pods use. A name is an alias on every node or on none, so one key of a ConfigMap decides
for all of them.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from nvdp.config import name_table, names
from nvdp.config.document import Value, text_at
from nvdp.config.settings import AliasRule, Settings

_NAMES_MODELS = re.compile(r"(?m)^[^#\n]{0,200}\b(gpus|aliases|defaultGpuName)\W?:")


def added(configs: Mapping[str | None, Settings], refused: list[Value | bytes]) -> dict[str | None, Settings]:
    """`refused` has the keys that could not be read. Their nodes go on with an earlier version of them."""
    alias = next((settings.flags.default_alias for settings in configs.values()), "")
    if not alias or any(map(_may_name_models, refused)):
        return {}
    if any(_has_own_names(settings, alias) for settings in configs.values()):
        return {}
    rule = AliasRule(alias, is_default=True, where="the default alias")
    return {
        key: replace(settings, naming=settings.naming._replace(aliases=(rule,)))
        for key, settings in configs.items()
    }


def _has_own_names(settings: Settings, alias: str) -> bool:
    """A name for shares, slices or a channel counts only if the alias could be the same.

    Otherwise sharing one card under a new name would take every model's name from the fleet.
    """
    whole_gpus = {settings.flags.default_gpu_name, *(rule.name for rule in settings.naming.gpus)}
    if settings.naming.aliases or whole_gpus != {name_table.STOCK_NAME}:
        return True
    real = name_table.real_names(settings)
    possible = name_table.names_of_known_products([alias])
    return alias in name_table.names_of_known_products(real) or any(
        names.render(name, "NVIDIA L4", "1g.5gb") in possible for name in real
    )


def _may_name_models(config: Value | bytes) -> bool:
    text = config.decode("latin-1") if isinstance(config, bytes) else text_at(config)
    return bool(_NAMES_MODELS.search(text))
