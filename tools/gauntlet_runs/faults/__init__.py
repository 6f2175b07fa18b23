"""Every fault that the gauntlet plants, under the cause id that `diff` should give it."""

from gauntlet_runs.faults import computing, positions, quantized, text, unknown, weights
from gauntlet_runs.faults.site import VARIANTS, Site, Unsuitable, Variant

__all__ = ["VARIANTS", "Site", "Unsuitable", "Variant"]
# Importing these is what fills VARIANTS.
__all__ += ["computing", "positions", "quantized", "text", "unknown", "weights"]
