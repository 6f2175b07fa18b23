//! Runs a checkpoint as a graph of named stages.
