//! Is the gap between a recorded stage and its replay noise?

pub mod measure;
pub mod pattern;
pub mod precision;

use bloomery_checkpoint::FloatType;

/// How a module's weights may differ from those behind the trace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Allowance {
    /// They may have been rounded to this type.
    pub rounding: Option<FloatType>,
    /// They may be a quantization of the others.
    pub quantization: bool,
    /// The others were quantized too. Their few distinct values then round the same way again and
    /// again, which can look like a gain.
    pub from_codes: bool,
}
