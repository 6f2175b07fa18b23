//! What can be found in a model or a trace with no reference.

#[allow(dead_code, unused_imports)]
pub(crate) mod signs;
