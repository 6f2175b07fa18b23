//! When a request is made again, and after how long.

use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;

use crate::{Error, Progress, Result};

/// After this many failures in a row, with no byte gained, it gives up.
const ATTEMPTS: u32 = 5;
/// A download is resumed this often, not counting the attempts that gained [`REAL_GAIN`] bytes. The
/// requests for a file are therefore bounded by its size.
const MAX_RESUMPTIONS: u32 = 40;
const REAL_GAIN: u64 = 16 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// In seconds: twice the five minutes over which the hub counts requests.
pub const LONGEST_WAIT: u64 = 600;

/// One limit of the `RateLimit` header that is used up, such as `"api";r=0;t=55`.
static SPENT_LIMIT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]+)").expect("valid pattern"));

pub enum Failure {
    Final(Error),
    /// Another attempt may work, after at least this many seconds.
    Passing(Error, u64),
    /// No connection was made.
    Unreachable(Error),
    /// It broke off, this many bytes further than it had ever been.
    Advanced(Error, u64),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// The seconds that a server asks for, by the values of its `RateLimit` and `Retry-After` headers.
pub fn asked_wait(rate_limit: Option<&str>, retry_after: Option<&str>) -> u64 {
    let limits = SPENT_LIMIT.captures_iter(rate_limit.unwrap_or_default());
    // The server has rounded the time down.
    let resets = limits.map(|limit| limit[1].parse().unwrap_or(u64::MAX).saturating_add(1));
    resets.chain(retry_after.and_then(|seconds| seconds.parse().ok())).max().unwrap_or(0)
}

/// Repeats `attempt` while its failures may pass, unless it is asked to wait over `longest` seconds.
pub fn retrying<T>(
    longest: u64,
    progress: &dyn Progress,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let (mut failures, mut resumptions) = (0, 0);
    loop {
        let (error, asked) = match attempt() {
            Ok(done) => return Ok(done),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Passing(error, asked)) => (error, asked),
            Err(Failure::Unreachable(error)) => (error, 0),
            Err(Failure::Advanced(error, gain)) => {
                (failures, resumptions) = (0, resumptions + u32::from(gain < REAL_GAIN));
                if resumptions > MAX_RESUMPTIONS {
                    return Err(error);
                }
                continue;
            }
        };
        if failures + 1 == ATTEMPTS || asked > longest {
            return Err(error);
        }
        if asked > 0 {
            progress.announce(&format!("waiting {asked} s, as the hub asks"));
        }
        std::thread::sleep(Duration::from_secs(asked).max(FIRST_PAUSE * (1 << failures)));
        failures += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_that_of_the_last_spent_limit_to_reset() {
        assert_eq!(asked_wait(Some(r#""api";r=0;t=55"#), None), 56);
        assert_eq!(asked_wait(Some(r#""a"; r=0; t=5, "b";r=7;t=90, "c";r=0;t=20"#), Some("3")), 21);
        assert_eq!(asked_wait(Some(r#""api";r=10;t=55"#), Some("3")), 3);
        assert_eq!(asked_wait(None, Some("Wed, 21 Oct 2026 07:28:00 GMT")), 0);
    }
}
