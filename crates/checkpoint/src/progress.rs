//! How long work tells its caller where it is. Libraries never print.

/// What a task's total counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Steps,
    /// Steps that are slow enough for a log to list.
    SlowSteps,
}

/// Receives one task at a time: starting a task ends the one before.
pub trait Progress: Sync {
    fn start(&self, task: &str, total: u64, unit: Unit);
    fn advance(&self, amount: u64);

    /// Receives a result that is known before the work is done.
    fn announce(&self, _result: &str) {}
}

/// Shows nothing.
pub struct Silent;

impl Progress for Silent {
    fn start(&self, _: &str, _: u64, _: Unit) {}
    fn advance(&self, _: u64) {}
}
