//! Compares two checkpoints without running them: settings, weights and tokenizers.

pub mod folds;
pub mod settings;
pub mod stops;
pub mod text_io;
pub mod weights;
