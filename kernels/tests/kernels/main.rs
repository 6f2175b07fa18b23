//! Every kernel against a plain f64 reference. Run them on a GPU, or through `tools/emulated-gpu`.

mod attention;
mod experts;
mod input;
mod linear;
mod planted;
mod refusals;
mod rowwise;
mod support;
mod vision;
mod weights;
