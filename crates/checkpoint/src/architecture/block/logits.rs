//! What some models do to the head's output.

use crate::architecture::comparison::Listing;

/// It keeps the order of the logits, so greedy decoding needs none of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logits {
    /// Divides each logit.
    pub divisor: f32,
    /// Each logit `x` then becomes `cap · tanh(x / cap)`.
    pub soft_cap: Option<f32>,
}

impl Logits {
    pub const UNCHANGED: Self = Self { divisor: 1.0, soft_cap: None };

    /// The model's logit for one output of its head.
    pub fn finish(self, x: f32) -> f32 {
        let x = x / self.divisor;
        self.soft_cap.map_or(x, |cap| cap * (x / cap).tanh())
    }

    pub(crate) fn list(self, listing: &mut Listing) {
        let Self { divisor, soft_cap } = self;
        listing.put("logits_scaling", divisor);
        listing.put_option("final_logit_softcapping", soft_cap);
    }
}
