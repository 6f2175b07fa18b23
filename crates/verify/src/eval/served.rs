//! Evaluates a server, by the log-probabilities that it gives.

use std::path::Path;

use bloomery_checkpoint::Progress;

use super::distribution::Token;
use super::{Evaluation, Request, Windows};
use crate::diff::Side;
use crate::endpoint::{Endpoint, Plan};
use crate::logprobs::{Checker, Score};
use crate::{Error, Result};

/// A server is not sent a whole text unasked.
const DEFAULT_SAMPLES: usize = 16;
const MAX_SAMPLES: usize = 1024;
/// Where a server scores no prompt, it continues each window by one token for this many of its own.
const TOKENS_PER_NEW_TOKEN: usize = 8;

pub fn eval_server(
    reference: Side,
    endpoint: &Endpoint,
    text: &Path,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Evaluation> {
    let refuse = |problem: String, hint| Err(Error::Incomparable { problem, hint });
    let samples = request.samples.unwrap_or(DEFAULT_SAMPLES);
    if request.sensitivity {
        return refuse(
            "`--sensitivity` needs the engine's weights".into(),
            "give its checkpoint as ENGINE",
        );
    } else if samples > MAX_SAMPLES {
        return refuse(
            format!("a server is sent at most {MAX_SAMPLES} windows"),
            "lower `--samples`",
        );
    }
    let checker =
        Checker::new(reference, None, (&request.python, request.options.device), progress)?;
    let tokenizer = checker.tokenizer()?;
    let windows = Windows::read(text, tokenizer, request.window, Some(samples))?;
    let windows = windows.for_vocabulary(checker.name(), tokenizer.id_limit())?;
    let texts = windows.iter().map(|ids| tokenizer.decode(ids)).collect::<Result<_, _>>()?;
    let plan = Plan::Texts(texts, request.window.div_ceil(TOKENS_PER_NEW_TOKEN));
    let mut evidence = checker.read(&checker.survey(endpoint, &plan)?)?;
    let scores = checker.score(&mut evidence)?;
    if scores.is_empty() {
        let problem = format!("{} gives no log-probabilities that can be compared", evidence.name);
        return refuse(problem, "`bloomery diff` says why, or judges its text alone");
    }
    let has_prompts = scores.iter().flatten().any(|score| score.losses.is_some());
    let mut notes = evidence.notes;
    notes.push(format!(
        "KL takes the tokens that the server does not list as one, so it is a lower bound{}",
        if has_prompts { "" } else { "; the server scores no prompt, so it is over greedy continuations of the windows, and there is no perplexity" }
    ));
    let token = |&Score { kl, same_top, losses }: &Score| match losses {
        None if has_prompts => None,
        _ => Some(Token { kl, same_top, losses: losses.unwrap_or([f64::NAN; 2]) }),
    };
    let by_window: Vec<_> =
        scores.iter().map(|own| own.iter().filter_map(token).collect()).collect();
    Ok(Evaluation::of([checker.name().into(), evidence.name], &by_window, None, request, notes))
}
