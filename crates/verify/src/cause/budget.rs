//! How long the search for causes may take.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::thresholds::{
    BUDGET_IN_VERDICTS, BUDGET_OF_ONE_CAUSE, LEAST_BUDGET_SECONDS, LEAST_SEARCH_SECONDS,
};
use crate::replay::torch::time_in_python;

/// Measures time as an idle machine would take it, so that a busy one names the same causes.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    wall: Instant,
    processor: Duration,
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or(Duration::ZERO) + time_in_python()
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { wall: Instant::now(), processor: processor_time() }
    }

    /// Other programs add to the time on the clock, and more threads to the processor's.
    fn elapsed(self) -> Duration {
        self.wall.elapsed().min(processor_time().saturating_sub(self.processor))
    }

    /// The budget of a diff that began when this did, and has just replayed every stage once.
    pub fn budget(self) -> Budget {
        let limit = self.elapsed().mul_f64(BUDGET_IN_VERDICTS);
        Budget(Some((self, limit.max(Duration::from_secs_f64(LEAST_BUDGET_SECONDS)))))
    }
}

#[derive(Clone, Copy)]
pub struct Budget(Option<(Stopwatch, Duration)>);

impl Budget {
    pub const UNLIMITED: Self = Self(None);

    pub fn none() -> Self {
        Self(Some((Stopwatch::start(), Duration::ZERO)))
    }

    /// The same with a little time left, however long settling the verdicts has taken since.
    pub fn renewed(self) -> Self {
        let least = Duration::from_secs_f64(LEAST_SEARCH_SECONDS);
        let renew = |(stopwatch, limit): (Stopwatch, Duration)| {
            (
                stopwatch,
                if limit.is_zero() { limit } else { limit.max(stopwatch.elapsed() + least) },
            )
        };
        Self(self.0.map(renew))
    }

    /// The part of what is left that one cause may have.
    pub fn for_one_cause(self) -> Self {
        Self(self.0.map(|(stopwatch, limit)| {
            (stopwatch, limit.min(stopwatch.elapsed() + limit.mul_f64(BUDGET_OF_ONE_CAUSE)))
        }))
    }

    pub fn is_spent(self) -> bool {
        self.0.is_some_and(|(stopwatch, limit)| {
            stopwatch.wall.elapsed() >= limit && stopwatch.elapsed() >= limit
        })
    }
}
