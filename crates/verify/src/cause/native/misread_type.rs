//! Bytes that were written as one number type are read as another.

use bloomery_checkpoint::FloatType::{self, Bf16, F16, F32};
use bloomery_checkpoint::internal::{FloatTypeExt, e4m3_to_f32};
use bloomery_runtime::internal::Matrix;

use super::saturation::Held;
use super::{Case, Explanation, Hypothesis, Kind, Sites};
use crate::cause::thresholds::{MIN_MISREAD_SHARE, MISREAD_ULPS};
use crate::replay::native::Step;
use crate::replay::native::narrow::Narrow;
use crate::schema::Cause;

pub(super) const KIND: Kind = Kind {
    id: "misread-type",
    fix: "make the buffer's writer and its reader agree on its type: convert the values, and do not reinterpret the pointer",
    propose: |case| hypotheses(case, case.sites("", |_| true).pop().into_iter().collect()),
    search: Some(search),
};

/// The type that was written, and the one that is read.
const MIXUPS: [(FloatType, FloatType); 6] =
    [(Bf16, F16), (F16, Bf16), (Bf16, F32), (F16, F32), (F32, Bf16), (F32, F16)];

/// What a reader of the wider or the narrower type takes for one buffer.
#[derive(Clone, Copy)]
enum Buffer {
    Row,
    Whole,
    /// The prefill's rows, and then each decoded one.
    Pass(usize),
}

/// `y` written as `from` and read as `to`. What lies past the written bytes is zero.
fn misread(y: &Matrix, (from, to): (FloatType, FloatType), buffer: Buffer) -> Matrix {
    let mut out = y.map(|_| 0.0);
    let first = y.width()
        * match buffer {
            Buffer::Row => 0,
            Buffer::Whole => y.tokens(),
            Buffer::Pass(prefill) => prefill.min(y.tokens()),
        };
    let (first, rest) = (
        0..first,
        (first..y.values().len()).step_by(y.width()).map(|start| start..start + y.width()),
    );
    for run in [first].into_iter().chain(rest) {
        let mut bytes = from.encode(&y.values()[run.clone()]);
        bytes.resize(run.len() * to.bytes(), 0);
        to.decode(&bytes, &mut out.values_mut()[run]);
    }
    out
}

fn mixups(prefill: usize) -> impl Iterator<Item = ((FloatType, FloatType), Buffer)> {
    MIXUPS.into_iter().flat_map(move |types| {
        let buffers = [Buffer::Row, Buffer::Whole, Buffer::Pass(prefill)].into_iter();
        buffers
            .take(if types.0.bytes() == types.1.bytes() { 1 } else { 3 })
            .map(move |buffer| (types, buffer))
    })
}

fn describe(name: &str, (from, to): (FloatType, FloatType)) -> String {
    format!("the engine writes {name} as {from}, and reads those bytes as {to}")
}

fn hypotheses<'a>(case: &Case<'a, '_>, all_sites: Vec<Sites>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in all_sites.iter().filter(|_| !case.undoing()) {
        for (types, buffer) in mixups(case.span.pass.prefill) {
            let edit = sites.each(move |step| step.after(move |y, _| misread(&y, types, buffer)));
            found.push(Hypothesis::new(edit, describe(&sites.name, types)));
        }
    }
    found
}

/// The same inside a span, and FP8's two types in a cache.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let is_computed = |step: &Step| !step.stage.op.only_copies();
    let inner = case
        .sites("", is_computed)
        .into_iter()
        .filter(|sites| sites.is_single() && sites.first.id != case.span.last().id);
    let mut found = Vec::new();
    for held in Held::in_caches(case).iter().filter(|_| !case.undoing()) {
        for (from, to) in [(Narrow::E4M3, Narrow::E5M2), (Narrow::E5M2, Narrow::E4M3)] {
            let edit = held.edit(held.first_reader(case), move |x| decode(to, encode(from, x)));
            let detail = format!(
                "the engine's cache writes its {} as {from}, and reads them as {to}",
                held.name
            );
            found.push(Hypothesis::new(edit, detail));
        }
    }
    found.extend(hypotheses(case, inner.collect()));
    found
}

fn decode(narrow: Narrow, code: u8) -> f32 {
    if narrow == Narrow::E4M3 {
        return e4m3_to_f32(code);
    }
    // E5M2 is the upper byte of an f16.
    let mut value = [0.0];
    F16.decode(&[0, code], &mut value);
    value[0]
}

fn encode(narrow: Narrow, x: f32) -> u8 {
    let top = narrow.top().unwrap_or(f32::MAX);
    let size = narrow.round(x.abs().min(top));
    // Codes rise with their values, and the sign has the top bit.
    let code = (0..7).rev().fold(0, |code, bit| {
        if decode(narrow, code | 1 << bit) <= size { code | 1 << bit } else { code }
    });
    code | u8::from(x.is_sign_negative()) << 7
}

/// Misread bytes are often NaNs, or too large for the type that recorded them. So the cause holds if the
/// values that are finite on both sides match, one by one.
pub(super) fn explain_non_finite(case: &Case) -> Option<Explanation> {
    let matches = |&(types, buffer): &(_, Buffer)| {
        let expected = misread(case.judged.expected(), types, buffer);
        let pairs = expected.values().iter().zip(case.recorded.values());
        let telling: Vec<_> = pairs.filter(|(a, b)| a.is_normal() && b.is_normal()).collect();
        let near = telling
            .iter()
            .filter(|(a, b)| (*a - *b).abs() <= MISREAD_ULPS * Bf16.unit_roundoff() * a.abs());
        telling.len() >= case.recorded.width()
            && near.count() as f64 >= MIN_MISREAD_SHARE * telling.len() as f64
    };
    let (types, _) = mixups(case.span.pass.prefill).filter(|_| !case.undoing()).find(matches)?;
    let detail = describe(case.span.last().name(), types) + "; that gives its finite values";
    let cause = Cause {
        id: KIND.id,
        confirmed: true,
        detail,
        fix: KIND.fix.into(),
        alternatives: Vec::new(),
    };
    Some(Explanation { cause, size: None })
}
