//! The causes that need no knowledge of the architecture. Python proposes edits to the config, the
//! parameters and the modules of a span, and they are fitted and confirmed here.

use serde::Deserialize;
use serde_json::{Value, json};

use super::thresholds::{FITS_PER_KIND, UNRELATED_COSINE};
use super::{Catalog, Effort, native};
use crate::phrase::number;
use crate::replay::torch::{TorchReplayer, TorchSpan};

type Case<'a, 'r, 'c> = super::Case<'c, TorchCatalog<'a, 'r>>;
type Hypothesis = super::Hypothesis<Value>;

/// Where a cause comes from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// A key of the config. It says more than an edit with the same effect, and so is listed first.
    Config,
    Other,
}

/// Of two causes that fit equally well with as many parameters, the earlier is named.
const KINDS: &[(&str, Origin)] = &[
    ("tied-head", Origin::Other),
    ("rope-theta", Origin::Config),
    ("rope-scaling", Origin::Config),
    ("attention-scale", Origin::Config),
    ("sliding-window", Origin::Config),
    ("soft-cap", Origin::Config),
    ("activation", Origin::Config),
    ("expert-routing", Origin::Config),
    ("residual", Origin::Config),
    ("scale-factor", Origin::Config),
    ("norm-eps", Origin::Config),
    ("config-key", Origin::Config),
    ("unloaded-weight", Origin::Other),
    ("missing-norm", Origin::Other),
    ("missing-bias", Origin::Other),
    ("activation", Origin::Other),
    ("skipped-module", Origin::Other),
    ("swapped-projections", Origin::Other),
    ("rope-pairing", Origin::Other),
    ("attention-scale", Origin::Other),
    ("scale-factor", Origin::Other),
    ("norm-offset", Origin::Other),
    ("position-offset", Origin::Other),
    ("head-permutation", Origin::Other),
    ("permuted-weight", Origin::Other),
    ("transposed-weight", Origin::Other),
    ("wrong-layer-weight", Origin::Other),
    ("expert-order", Origin::Other),
    ("norm-eps", Origin::Other),
    ("rope-theta", Origin::Other),
    ("rope-scaling", Origin::Other),
    ("sliding-window", Origin::Other),
    ("soft-cap", Origin::Other),
    ("expert-routing", Origin::Other),
    ("residual", Origin::Other),
    ("config-key", Origin::Other),
];

/// The starting points of a fit, spread over its range.
const POINTS: usize = 4;
/// How far a number is moved to see which way the output follows.
const PROBE: f64 = 1.1;

#[derive(Clone, Copy)]
pub struct TorchCatalog<'a, 'r> {
    /// The same recording replayed with the model that made it, if that is at hand.
    pub reference: Option<&'r TorchReplayer<'a>>,
}

#[derive(Deserialize)]
struct Proposal {
    edit: Option<Value>,
    detail: String,
    fit: Option<Fit>,
    /// The range of a whole number that is to be fitted.
    whole: Option<[i64; 2]>,
    #[serde(default)]
    params: usize,
}

#[derive(Clone, Copy, Deserialize)]
struct Fit {
    low: f64,
    high: f64,
    near: f64,
}

impl Proposal {
    fn with(&self, value: impl Into<Value>) -> Value {
        let mut edit = self.edit.clone().unwrap_or_default();
        edit["value"] = value.into();
        edit
    }

    fn hypothesis(&self, case: &Case) -> Option<Hypothesis> {
        let fitted = |edit, shown: String| {
            Hypothesis::new(edit, self.detail.replacen("{}", &shown, 1)).fitted(1)
        };
        Some(match (&self.edit, self.fit, self.whole) {
            (None, ..) => Hypothesis::guess(&self.detail),
            (_, Some(Fit { low, high, near }), _) => {
                let value = case.fit_number(low..=high, POINTS, near, |value| self.with(value))?;
                fitted(self.with(value), number(value)).sized(value)
            }
            (_, _, Some([low, high])) => {
                let value = case.fit_whole(low..=high, |value| self.with(value))?;
                fitted(self.with(value), value.to_string())
            }
            (Some(edit), ..) => Hypothesis::new(edit.clone(), &self.detail).fitted(self.params),
        })
    }
}

impl<'a> Catalog for TorchCatalog<'a, '_> {
    type Span = TorchSpan<'a>;

    fn count(self) -> usize {
        KINDS.len()
    }

    fn describe(self, kind: usize) -> (&'static str, &'static str) {
        let fix = match KINDS[kind] {
            (_, Origin::Config) | ("config-key", _) => {
                "read this setting from the model's config, and apply it as the model's code does"
            }
            ("skipped-module", _) => "run this module, as the model's code does",
            ("permuted-weight", _) => "load the rows of this weight in their stored order",
            (id, _) => native::fix_for(id),
        };
        (KINDS[kind].0, fix)
    }

    fn propose(case: &super::Case<Self>, kind: usize, effort: Effort) -> Vec<Hypothesis> {
        let ((id, origin), thorough) = (KINDS[kind], effort == Effort::Thorough);
        let all = case.span.proposals[usize::from(thorough)].get_or_init(|| {
            let request = json!({"thorough": thorough, "undoing": case.undoing(), "unrelated_cosine": UNRELATED_COSINE});
            case.span.call("propose", request).map(|(all, _)| all).unwrap_or_default()
        });
        let is_own = |each: &&Value| {
            each["kind"] == id && (each["is_key"] == true) == (origin == Origin::Config)
        };
        let own = all.iter().filter(is_own).filter_map(|each| Proposal::deserialize(each).ok());
        let (mut fits, fixed): (Vec<_>, Vec<_>) = own.partition(|proposal| proposal.fit.is_some());
        if fits.len() > FITS_PER_KIND {
            // A fit takes many replays, and one shows whether the error lies along it.
            let promise = |proposal: &Proposal| {
                let moved =
                    proposal.fit.and_then(|fit| case.replay(&proposal.with(PROBE * fit.near)));
                moved.map_or(0, |moved| (1e6 * case.alignment(&moved).abs()) as u64)
            };
            fits.sort_by_cached_key(|proposal| std::cmp::Reverse(promise(proposal)));
            fits.truncate(FITS_PER_KIND);
        }
        fixed.iter().chain(&fits).filter_map(|proposal| proposal.hypothesis(case)).collect()
    }

    fn in_reference(self, span: &TorchSpan<'a>) -> Option<TorchSpan<'a>> {
        let reference = self.reference?;
        let stage = reference.stage_named(span.name())?;
        reference.span(stage).ok().map(|(span, _)| span)
    }
}
