//! Regression cases for CI.
