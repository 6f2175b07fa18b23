//! What should the engine have computed?

pub mod native;
