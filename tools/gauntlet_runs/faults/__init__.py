"""Every fault that the gauntlet plants, under the cause id that `diff` should give it."""

from gauntlet_runs.faults import (
    cache,
    computing,
    decoding,
    merging,
    positions,
    quantized,
    routing,
    text,
    types,
    unknown,
    weights,
)
from gauntlet_runs.faults.site import SERVING_VARIANTS, VARIANTS, Site, Unsuitable, Variant

__all__ = ["SERVING_VARIANTS", "VARIANTS", "Site", "Unsuitable", "Variant"]
# Importing these is what fills VARIANTS and SERVING_VARIANTS.
__all__ += ["computing", "positions", "quantized", "text", "unknown", "weights"]
__all__ += ["cache", "decoding", "merging", "routing", "types"]
