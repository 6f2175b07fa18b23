//! The JSON of `polygraphy run --save-outputs`: for each runner and iteration, its outputs by name,
//! each a `.npy` array in base64.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bloomery_checkpoint::internal::{Tensor, some_of};
use serde::Deserialize;

use super::{COPY_AGAIN, Place, names, npy, refuse};
use crate::Result;
use crate::trace::Trace;

const SAVE: &str = "pass the file that `polygraphy run --save-outputs FILE` wrote";

#[derive(Deserialize)]
struct RunResults<'a> {
    #[serde(borrow, rename = "lst")]
    runners: Vec<Runner<'a>>,
}

type Runner<'a> = (String, Vec<Iteration<'a>>);

#[derive(Deserialize)]
struct Iteration<'a> {
    #[serde(borrow)]
    outputs: BTreeMap<String, Output<'a>>,
}

#[derive(Deserialize)]
struct Output<'a> {
    #[serde(borrow)]
    values: Values<'a>,
}

#[derive(Deserialize)]
struct Values<'a> {
    /// A torch tensor has another key.
    #[serde(borrow, default)]
    array: Cow<'a, str>,
}

pub fn is_json(bytes: &[u8]) -> bool {
    matches!(without_bom(bytes).trim_ascii_start(), [b'{' | b'[', ..])
}

/// Given a folder, Polygraphy writes each iteration to a numbered file.
pub fn is_file(name: &str) -> bool {
    let numbered = |stem: &str| stem.len() == 10 && stem.bytes().all(|byte| byte.is_ascii_digit());
    name.strip_suffix(".json").is_some_and(numbered)
}

pub fn open(path: &Path, bytes: &[u8], place: Place) -> Result<Trace> {
    let RunResults { runners } =
        serde_json::from_slice(without_bom(bytes)).map_err(|cause| match cause.is_data() {
            true => refuse(path, "is JSON, but not Polygraphy's results", SAVE),
            false => refuse(path, format!("is cut off or damaged: {cause}"), COPY_AGAIN),
        })?;
    let (runner, iterations) = choose(&runners, place).ok_or_else(|| {
        let names: Vec<_> = runners.iter().map(|(name, _)| name).collect();
        let problem = format!("has {} runners [{}]", names.len(), some_of(&names, 4));
        refuse(path, problem, "save each runner's outputs to a file of its own")
    })?;
    let first = iterations.first().ok_or_else(|| refuse(path, "has no iterations", SAVE))?;
    let mut tensors = BTreeMap::new();
    for (name, Output { values }) in &first.outputs {
        let misread = |why| refuse(path, format!("has `{name}`, which {why}"), SAVE);
        tensors.insert(name.clone(), decode(&values.array).map_err(misread)?);
    }
    // A runner's name ends in a counter and the time.
    let runner = runner.split_once("-N").map_or(&runner[..], |(name, _)| name);
    let mut trace =
        Trace::of_dump(path, &format!("Polygraphy's {runner}"), tensors, names::stage_of)?;
    if iterations.len() > 1 {
        let note = format!(
            "only the first of {} iterations in {} is compared",
            iterations.len(),
            trace.name
        );
        trace.origin.notes.push(note);
    }
    Ok(trace)
}

/// Where onnxruntime ran beside one other runner, it is the reference and the other the engine.
fn choose<'a, 'b>(runners: &'a [Runner<'b>], place: Place) -> Option<&'a Runner<'b>> {
    let fits = |(name, _): &&Runner| {
        runners.len() == 1 || name.starts_with("onnxrt") == (place == Place::Reference)
    };
    let mut fitting = runners.iter().filter(fits);
    fitting.next().filter(|_| fitting.next().is_none())
}

fn decode(array: &str) -> Result<Tensor, String> {
    if array.is_empty() {
        return Err("is not a NumPy array; give Polygraphy NumPy inputs, not torch tensors".into());
    }
    npy::parse(STANDARD.decode(array).map_err(|_| "is not in base64")?.into())
}

fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
