//! A setting that is right in the prefill and wrong in decode, or the reverse. Engines run the two
//! through different kernels, so any setting's cause may hold in one alone.

use std::ops::Range;
use std::rc::Rc;

use super::{Case, Edit, Hypothesis, Propose};
use crate::replay::Span;
use crate::replay::native::{NativeSpan, edit_tokens};

/// `edit`, for `tokens` alone.
pub fn only<'a>(edit: Edit<'a>, tokens: Range<usize>) -> Edit<'a> {
    Rc::new(move |step| edit_tokens(step, &tokens, &edit))
}

/// What `propose` makes of the one phase that is wrong, if only one is.
pub fn hypotheses<'a>(case: &Case<'a, '_>, propose: Propose) -> Vec<Hypothesis<'a>> {
    let (prefill, tokens) = (case.span.pass.prefill, case.tokens());
    if prefill >= tokens || case.span.info().prefill.is_none() {
        return Vec::new();
    }
    let errors = case.errors(case.judged.expected());
    let mean = |errors: &[f64]| errors.iter().sum::<f64>() / errors.len() as f64;
    let (name, phase) = match mean(&errors[prefill..]) > mean(&errors[..prefill]) {
        true if case.is_right_before(prefill) => ("decode", prefill..tokens),
        false if case.wrong.iter().all(|&token| token < prefill) => ("the prefill", 0..prefill),
        _ => return Vec::new(),
    };
    let span = NativeSpan { edited_tokens: Some(phase.clone()), ..case.span.clone() };
    let confine = |hypothesis: Hypothesis<'a>| {
        let edit = Some(only(hypothesis.edit?, phase.clone()));
        // The phase is one more thing that was fitted, so an edit that needs none wins a tie.
        let fitted_params = hypothesis.fitted_params.max(1) + 1;
        Some(Hypothesis {
            edit,
            detail: format!("in {name} alone, {}", hypothesis.detail),
            fitted_params,
            ..hypothesis
        })
    };
    propose(&case.other(&span, case.recorded, case.judged))
        .into_iter()
        .filter_map(confine)
        .collect()
}
