//! What an engine says of its next tokens: a server's replies, or the rollouts of RL training.
//!
//! Both become [`Evidence`], which `logprobs/` judges.

mod about;
mod client;
mod dialect;
mod evidence;
mod mending;
mod probes;
mod reply;
mod rollouts;
mod spelling;
mod survey;
mod transcript;

pub use self::client::{Endpoint, is_url, redacted};
pub use self::evidence::{Evidence, Observation, Sequence, UNREAD_PROMPT};
pub use self::probes::{Message, Plan, Probe, Prompt, Purpose};
pub use self::rollouts::{are_rollouts, read_rollouts};
pub use self::survey::{survey, time_one};
pub use self::transcript::Transcript;
