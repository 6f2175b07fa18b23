"""The `serving` suite: engines as they are deployed, and the faults that they are known for."""

from dataclasses import asdict, dataclass
from random import Random

from gauntlet_runs.arithmetic import Arithmetic
from gauntlet_runs.cases import Case, Plan, Suite
from gauntlet_runs.engine import TAPS, Engine, Values
from gauntlet_runs.faults import SERVING_VARIANTS, VARIANTS, Unsuitable, Variant
from gauntlet_runs.library import FLOAT, GPT2, REAL, SEEDED_GPT2, TRAITS, Library
from gauntlet_runs.model import quantized
from gauntlet_runs.rounding import EXACT, Rounding
from gauntlet_runs.score import SERVING
from gauntlet_runs.setups import HEALTHY, SETUPS, USUAL_FORMS, WITH_LOGITS, Setup
from oracle.folder import Json

# Some runs need what a trained model lacks, so these give each about one run in eight.
GPT2_SHARE, REAL_SHARE = 0.26, 0.14
GPT2_TRAITS = {None, "mlp", "biases", "square"}
# GPT-2 has no rope, no grouped heads, no gate, and one fused projection for q, k and v.
NOT_IN_GPT2 = ("rope-", "position-", "head-", "gqa-", "swapped-", "qkv-", "norm-offset")
# Fixtures share the smallest model and few forms of it.
FIXTURE_MODEL, FIXTURE_FORMS = "qwen3", (FLOAT, "int4", "fp8", "rotated-both")

OWN_FAULTS = [variant for variants in SERVING_VARIANTS.values() for variant in variants]
CORE_FAULTS = {
    id: usable
    for id, variants in sorted(VARIANTS.items())
    if (usable := [v for v in variants if "engine" in v.places and not v.outside and not v.dtype])
}


@dataclass(frozen=True)
class Slot:
    """What a seed is for, whatever else it draws."""

    setup: str
    variant: Variant | None = None
    # A fault of the core suite is drawn, and planted on top of the setup.
    core_fault: bool = False


def slot_of(seed: int) -> Slot:
    """Of five seeds, two are healthy, two have a fault of this suite, and one a core fault."""
    turn, place = divmod(seed, 5)
    names, index = list(HEALTHY), 2 * turn + place // 2
    if place == 4:
        return Slot(names[turn % len(names)], core_fault=True)
    if place % 2 == 0:
        return Slot(names[index % len(names)])
    variant = OWN_FAULTS[index % len(OWN_FAULTS)]
    return Slot(variant.setup, variant)


def forms_of(setup: Setup, variant: Variant | None) -> list[str]:
    forms = setup.forms or USUAL_FORMS
    if not variant or not variant.formats:
        return list(forms)
    # Misread codes cannot be named without the checkpoint that holds them.
    return [] if setup.assume else [form for form in forms if form in variant.formats]


def draw_model(rng: Random, variant: Variant | None, form: str, library: Library) -> str:
    needs = variant.needs if variant else None
    if library.tiny and needs in {None, *TRAITS[FIXTURE_MODEL]}:
        return FIXTURE_MODEL
    # Gemma's norms after each branch have gains that no rotation of the stream can pass.
    unfit = {"loud", "near-ties", "gemma" if form.startswith(("rotated-s", "rotated-b")) else ""}
    names = [n for n, has in TRAITS.items() if needs in {None, *has} and has.isdisjoint(unfit)]
    fits_gpt2 = not variant or (
        "engine" in variant.places and not variant.id.startswith(NOT_IN_GPT2)
    )
    share = rng.random()
    if share < GPT2_SHARE and fits_gpt2 and form == FLOAT and needs in GPT2_TRAITS:
        return GPT2 if library.gpt2 else SEEDED_GPT2
    if share > 1 - REAL_SHARE and library.smollm2 and REAL in names:
        return REAL
    if not (seeded := [name for name in names if name != REAL]):
        raise Unsuitable
    return rng.choice(seeded)


def draw(seed: int, rng: Random, library: Library) -> Plan:
    slot = slot_of(seed)
    setup, variant = SETUPS[slot.setup], slot.variant
    if slot.core_fault:
        variant = rng.choice(rng.choice(list(CORE_FAULTS.values())))
    if not (forms := forms_of(setup, variant)):
        raise Unsuitable
    form, taps = rng.choice(forms), rng.choice(setup.taps)
    if library.tiny:
        form, taps = next((f for f in FIXTURE_FORMS if f in forms), forms[0]), "hooks"
        taps = "hidden" if setup.taps == WITH_LOGITS else taps
    model = draw_model(rng, variant, form, library)
    rounding = Rounding.draw((variant and variant.dtype) or rng.choice(setup.dtypes), rng)
    sides = "model-trace"
    float_reference = rng.random() < 0.5 or bool(setup.assume) or slot.setup == "rotation"
    if slot.variant and rng.choice(slot.variant.places) == "checkpoint":
        # GPT-2 is never written, and a fixture's trace takes less room than a checkpoint.
        spared = model in (GPT2, SEEDED_GPT2) or library.tiny
        if not (spared and "engine" in slot.variant.places):
            sides, float_reference = rng.choice(("model-model", "trace-model")), True
    elif slot == Slot("rotation") and (rng.random() < 0.6 or library.tiny):
        sides = "model-model"
    if sides == "model-model":
        rounding, taps = EXACT, "full"
    kind = variant.id if variant else slot.setup
    return Plan(seed, kind, variant, model, form, sides, float_reference, rounding, taps, SERVING)


class ServingCase(Case):
    def __init__(self, plan: Plan, rng: Random, library: Library) -> None:
        self.setup_name = slot_of(plan.seed).setup
        self.setup = SETUPS[self.setup_name]
        super().__init__(plan, rng, library)
        if self.arithmetic.caches and rng.random() < 0.5:
            self.taps = [name for name in self.taps if not name.endswith("_cache")]
        if library.tiny and plan.variant and plan.sides != "model-model":
            # To save room, a fixture shows the inside of one layer only.
            inside = f"model.layers.{min(self.site.layers)}."
            self.taps = [s for s in self.taps if TAPS["hidden"](s) or s.startswith(inside)]
        if tuned := self.site.other_reference:
            if plan.sides == "model-model":
                tuned = tuned.write(self.folder / "reference", like=self.reference)
            self.reference = tuned
            self.healthy = self.engine(quantized(tuned, plan.form, self.site.group))

    def draw_arithmetic(self, rng: Random) -> Arithmetic:
        plain = Engine(self.loaded, self.plan.rounding, self.prefill)
        arithmetic, self.setup_detail = self.setup.draw(rng, plain, self.ids)
        # Rounding the log-probabilities is noise that the healthy error would not count.
        if self.plan.variant and arithmetic.log_probabilities not in (None, "f32"):
            raise Unsuitable
        return arithmetic

    def with_engine_trace(self) -> tuple[list[str], Values, Values]:
        arguments, found, expected = super().with_engine_trace()
        if self.setup.assume:
            arguments[2:] = ["--assume", self.setup.assume]
        return arguments, found, expected

    def known_weights(self) -> Engine:
        return self.exact(self.reference if self.setup.assume else self.loaded)

    def about_suite(self) -> Json:
        variant = self.plan.variant
        return {
            "suite": SERVING,
            "variant": variant.plant.__name__ if variant else None,
            "one_finding": bool(variant and variant.one_finding),
            "setup": self.setup_name,
            "setup_detail": self.setup_detail,
            "healthy": self.setup.healthy,
            "arithmetic": {k: value for k, value in asdict(self.arithmetic).items() if value},
        }


SUITE = Suite(SERVING, draw, ServingCase)
