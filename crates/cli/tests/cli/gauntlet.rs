//! Faults that an independent engine planted.
