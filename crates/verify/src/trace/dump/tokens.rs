//! Whether two sequences of ids come from one prompt. A dump may continue with generated tokens,
//! and a llama.cpp session stops one token short.

use super::Kind;
use crate::trace::Trace;

#[derive(Clone)]
pub struct Tokens {
    pub ids: Vec<u32>,
    /// How many are the prompt, where that is known.
    pub prompt: Option<usize>,
    /// Whether the prompt's last token may be missing.
    pub omits_last: bool,
}

impl Tokens {
    pub fn given(ids: &[u32]) -> Self {
        Self { ids: ids.to_vec(), prompt: Some(ids.len()), omits_last: false }
    }

    pub fn of(trace: &Trace) -> Self {
        let (prompt, omits_last) = match &trace.origin.kind {
            Kind::LlamaState(state) => (None, state.is_session()),
            Kind::Vllm | Kind::Capture(_) => (None, false),
            _ => (Some(trace.prefill()), false),
        };
        Self { ids: trace.ids.clone(), prompt, omits_last }
    }

    /// How many ids both start with, if those cover the prompt.
    pub fn shared(&self, other: &Self) -> Option<usize> {
        let same = self.ids.iter().zip(&other.ids).take_while(|(a, b)| a == b).count();
        let shortest = self.ids.len().min(other.ids.len());
        let prompt = self.prompt.max(other.prompt).unwrap_or(shortest);
        let holds_it = |side: &Self| prompt <= side.ids.len() + usize::from(side.omits_last);
        (holds_it(self) && holds_it(other) && same >= prompt.min(shortest)).then_some(same)
    }

    /// If the prompts differ, how many ids of each to show, so that their different lengths are not
    /// reported as an edit.
    pub fn shown(&self, other: &Self) -> [usize; 2] {
        match (self.prompt, other.prompt) {
            (Some(ours), Some(theirs)) => [ours, theirs],
            (None, None) => [self.ids.len(), other.ids.len()],
            (Some(_), None) => {
                let [theirs, ours] = other.shown(self);
                [ours, theirs]
            }
            (None, Some(theirs)) => {
                let ending = &other.ids[theirs.saturating_sub(2)..theirs];
                let ends = |&end: &usize| self.ids[..end].ends_with(ending);
                match (theirs / 2..=self.ids.len()).rfind(ends) {
                    Some(end) => [end, theirs],
                    None => [self.ids.len(), (theirs - usize::from(self.omits_last)).max(1)],
                }
            }
        }
    }
}
