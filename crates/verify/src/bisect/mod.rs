//! Finds the narrowest change of build decisions that restores agreement.
