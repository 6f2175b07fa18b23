//! Token ids for a dump that has none. Before the first attention a token's row depends on that
//! token alone, so it can be looked up in the vocabulary.

use bloomery_checkpoint::internal::{Graph, Place, Role, StageKind, Tokenizer, Vision};
use bloomery_checkpoint::{Model, Progress, Unit};
use bloomery_runtime::internal::{Matrix, check_ids, reference};

use super::Kind;
use super::chain::{self, Chain};
use super::names::is_stage;
use super::tokens::Tokens;
use crate::Result;
use crate::trace::input::show_ids;
use crate::trace::{BoundTrace, Trace};

const GIVE_IDS: &str = "pass `--prompt` or `--ids`";
const VOCABULARY_CHUNK: usize = 4096;
/// A row this near to the expected token's needs no search: it is within a few 16-bit roundings.
const MATCH_DISTANCE: f64 = 0.02;
/// Beyond this, which is a cosine of 0.875, a row matches no token. INT4 weights stay below half of
/// it.
const MAX_DISTANCE: f64 = 0.5;
/// The nearest token must be within this share of the distance to the next one.
const MAX_DISTANCE_RATIO: f64 = 0.75;
/// The expected token is kept unless another is this many times nearer.
const OVERRULE_FACTOR: f64 = 2.0;
const CHARACTERS_SHOWN: usize = 160;

/// The token whose row is nearest to a recorded one.
#[derive(Clone, Copy)]
struct Match {
    id: u32,
    distance: f64,
    /// The distance to the next nearest.
    runner_up: f64,
}

/// Sets `trace.ids`. The `expected` tokens are taken wherever layer 0 does not contradict them.
pub fn ids(
    trace: &mut Trace,
    model: Option<&Model>,
    expected: Option<&Tokens>,
    tokenizer: Option<&Tokenizer>,
    progress: &dyn Progress,
) -> Result<()> {
    let count = token_count(trace)?.or(expected.map(|tokens| tokens.ids.len()));
    let Some(count) = count else {
        return Err(if trace.stages().any(is_stage) {
            trace.error("has no token ids".into(), GIVE_IDS)
        } else {
            trace.nothing_to_compare()
        });
    };
    trace.ids = vec![0; count];
    let prompt = trace.prefill();
    let mut hints = match &trace.origin.kind {
        Kind::EdgeLlm(sampled) => sampled.clone(),
        _ => vec![None; count],
    };
    let lines_up =
        |tokens: &&Tokens| tokens.prompt.is_none_or(|given| [prompt, count].contains(&given));
    if let Some(tokens) = expected.filter(lines_up) {
        let taken = tokens.prompt.unwrap_or(prompt);
        hints.iter_mut().zip(&tokens.ids[..]).take(taken).for_each(|(hint, &id)| *hint = Some(id));
    }

    let source = model.map(|model| first_rows(trace, model)).transpose()?.flatten();
    let mut ids = hints.clone();
    if let Some((model, (stage, rows))) = model.zip(source.as_ref()) {
        ids = look_up(model, stage, rows, &hints, progress)?;
        // Rows that are swapped are a fault of the cache, which replay will find.
        let moved = |id: &Option<u32>| id.is_some() && hints[..prompt].contains(id);
        if stage.ends_with("cache")
            && ids.iter().zip(&hints[..prompt]).filter(|(id, hint)| id != hint).count() > 1
            && expected.is_some_and(|tokens| tokens.prompt == Some(prompt))
            && ids[..prompt].iter().all(moved)
        {
            ids[..prompt].copy_from_slice(&hints[..prompt]);
        }
    }
    let known: Vec<_> = ids.iter().map_while(|id| *id).collect();
    // A session on the other side cannot tell the prompt's last token.
    let needed = prompt - usize::from(expected.is_some_and(|tokens| tokens.omits_last));
    if known.len() < needed.max(1) {
        let unlike = source.map(|(stage, _)| {
            format!(", and row {} of `{stage}` does not clearly match any one token", known.len())
        });
        return Err(match expected {
            Some(tokens) => trace.error(
                format!(
                    "has no token ids, and a prompt of {prompt} tokens where {} were expected{}",
                    tokens.ids.len(),
                    unlike.unwrap_or_default()
                ),
                "pass the exact ids that the engine ran as `--ids`",
            ),
            None => {
                trace.error(format!("has no token ids{}", unlike.unwrap_or_default()), GIVE_IDS)
            }
        });
    }

    let name = &trace.name;
    match source {
        Some((stage, _)) if ids != hints => trace.origin.notes.push(format!(
            "{name} has no token ids, so they were recovered from `{stage}`: {}",
            show(&known, tokenizer)
        )),
        Some(_) => {}
        None => trace
            .origin
            .notes
            .push(format!("{name} has no token ids, and is assumed to have run the expected ones")),
    }
    trace.ids[..known.len()].copy_from_slice(&known);
    if known.len() < count {
        trace.origin.notes.push(format!(
            "the last {} tokens of {name} are unknown, and are not compared",
            count - known.len()
        ));
        trace.truncate(known.len())?;
    }
    Ok(())
}

/// The number of tokens in the tensors, if their shapes show it.
fn token_count(trace: &Trace) -> Result<Option<usize>> {
    let mut counts = Vec::new();
    for stage in trace.stages().filter(|stage| is_stage(stage) && !Vision::owns(stage)) {
        let tensor = trace.tensor(stage)?;
        match tensor.shape[..] {
            // These may be the last token's alone.
            _ if tensor.data.is_empty()
                || (stage.starts_with(Role::HEAD)
                    && tensor.shape.iter().rev().skip(1).all(|&n| n == 1)) => {}
            [tokens, _] | [1, tokens, _] => {
                counts.push((stage.ends_with(".input"), stage == Role::HEAD, tokens))
            }
            [1, _, tokens, _] if stage.ends_with("cache") => counts.push((true, false, tokens)),
            _ => {}
        }
    }
    Ok(counts.into_iter().min_by_key(|&(input, head, _)| (head, input)).map(|(.., tokens)| tokens))
}

/// The first recorded stage that depends on the token alone, and its rows.
fn first_rows(trace: &Trace, model: &Model) -> Result<Option<(String, Matrix)>> {
    use StageKind::{Embedding, Key, MixerNorm, Query, Value, ValueCache};
    let graph = Graph::new(&model.settings, false);
    let bound = BoundTrace::of_any(trace, &graph, model)?;
    let in_first_layer =
        [MixerNorm, Value, ValueCache, Key, Query].map(|kind| Place::in_layer(0, kind));
    for id in [Place::outer(Embedding)]
        .into_iter()
        .chain(in_first_layer)
        .filter_map(|place| graph.at(place))
    {
        let name = graph.stages[id].label();
        if let Some(rows) = bound.read(id, None)?
            && Chain::to(model, name)?.ignores_position()
        {
            return Ok(Some((name.into(), rows)));
        }
    }
    Ok(None)
}

/// Each row's token, if the row or its hint identifies one.
fn look_up(
    model: &Model,
    stage: &str,
    rows: &Matrix,
    hints: &[Option<u32>],
    progress: &dyn Progress,
) -> Result<Vec<Option<u32>>> {
    let (chain, vocab_size) = (Chain::to(model, stage)?, model.settings.vocab_size);
    let hinted: Vec<_> = hints.iter().map(|hint| hint.unwrap_or(0)).collect();
    check_ids(&hinted, &model.settings)?;
    let expected = chain.run(&hinted);
    let misfits: Vec<_> =
        rows.rows().zip(expected.rows()).map(|(a, b)| chain::separation(a, b)).collect();
    if hints.iter().zip(&misfits).all(|(hint, &misfit)| hint.is_some() && misfit <= MATCH_DISTANCE)
    {
        return Ok(hints.to_vec());
    }
    let choose = |((found, hint), misfit): ((Match, &Option<u32>), f64)| {
        let sure =
            found.distance < MAX_DISTANCE && found.distance < MAX_DISTANCE_RATIO * found.runner_up;
        let contradicted = misfit > MATCH_DISTANCE
            && found.distance < MAX_DISTANCE
            && misfit > OVERRULE_FACTOR * found.distance;
        hint.filter(|_| !contradicted).or(sure.then_some(found.id))
    };
    Ok(nearest(&chain, vocab_size, rows, progress)
        .into_iter()
        .zip(hints)
        .zip(misfits)
        .map(choose)
        .collect())
}

/// Which of `rows` is a row of the embedding, if one is.
pub fn embedded_row(
    model: &Model,
    rows: &Matrix,
    progress: &dyn Progress,
) -> Result<Option<usize>> {
    let found =
        nearest(&Chain::to(model, Role::EMBEDDING)?, model.settings.vocab_size, rows, progress);
    let nearest = found.iter().enumerate().min_by(|a, b| a.1.distance.total_cmp(&b.1.distance));
    Ok(nearest.filter(|(_, found)| found.distance <= MATCH_DISTANCE).map(|(row, _)| row))
}

fn nearest(chain: &Chain, vocab_size: usize, rows: &Matrix, progress: &dyn Progress) -> Vec<Match> {
    let (rows, ids) = (unit_rows(rows.clone()), (0..vocab_size as u32).collect::<Vec<_>>());
    let far = chain::of_cosine(-1.0);
    let mut matches = vec![Match { id: 0, distance: far, runner_up: far }; rows.tokens()];
    progress.start("recovering the token ids", vocab_size as u64, Unit::Steps);
    for ids in ids.chunks(VOCABULARY_CHUNK) {
        let known = unit_rows(chain.run(ids));
        let cosines =
            reference::product(&rows, ids.len(), |at, out| out.copy_from_slice(known.row(at)));
        for (best, cosines) in matches.iter_mut().zip(cosines.rows()) {
            for (&id, &cosine) in ids.iter().zip(cosines) {
                // A cosine in f32 cannot tell smaller distances apart.
                let distance = chain::of_cosine(cosine.into()).max(1e-3);
                best.runner_up = best.runner_up.min(distance.max(best.distance));
                if distance < best.distance {
                    (best.id, best.distance) = (id, distance);
                }
            }
        }
        progress.advance(ids.len() as u64);
    }
    matches
}

fn unit_rows(mut x: Matrix) -> Matrix {
    for row in x.rows_mut() {
        let length = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32;
        row.iter_mut().for_each(|x| *x /= length);
    }
    x
}

/// The text of `ids`, cut short, or else the ids.
pub fn show(ids: &[u32], tokenizer: Option<&Tokenizer>) -> String {
    let Some(text) = tokenizer.and_then(|tokenizer| tokenizer.spell(ids).ok()) else {
        return show_ids(ids, None);
    };
    let start: String = text.chars().take(CHARACTERS_SHOWN).collect();
    format!("{start:?}{}", if start.len() < text.len() { "…" } else { "" })
}
