//! What can be found in a model or a trace with no reference.
