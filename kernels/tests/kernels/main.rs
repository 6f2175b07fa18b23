//! Every kernel against a plain f64 reference. A plain `cargo test` ignores those that need a device.
//! Run them through `tools/emulated-gpu`, or on a GPU with `-- --include-ignored --skip planted::`.

mod attention;
mod experts;
mod input;
mod linear;
mod planted;
mod recurrent;
mod refusals;
mod rowwise;
mod support;
mod vision;
mod weights;
