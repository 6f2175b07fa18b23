//! The folder of transformers' `model_addition_debugger_context`: a safetensors file for each
//! tensor, named `CLASS.MODULE_outputs` or `CLASS.MODULE_inputs_args_0`. Only modules with no
//! children have their outputs saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bloomery_checkpoint::internal::container::Store;
use bloomery_checkpoint::internal::family::{canonical_name, known_names};
use bloomery_checkpoint::internal::{StageKind, Tensor};

use super::{names, refuse};
use crate::Result;
use crate::trace::{IDS, PIXELS, Trace};

const TREE: &str = "_debug_tree_FULL_TENSORS.json";

pub fn is_file(name: &str) -> bool {
    name.ends_with(TREE) || name.ends_with("_outputs.safetensors")
}

pub fn open(path: &Path, files: &[String]) -> Result<Trace> {
    let (mut tensors, mut classes) = (BTreeMap::new(), BTreeSet::new());
    for file in files {
        let Some(name) = file.strip_suffix(".safetensors") else { continue };
        let (store, _) = Store::open_safetensors(&path.join(file))?;
        if store.spec("data").is_some() {
            classes.extend(name.split_once('.').map(|(class, _)| class));
            tensors.insert(name.to_owned(), store.load("data")?);
        }
    }
    if tensors.is_empty() {
        return Err(refuse(
            path,
            "holds no tensors, only their text",
            "run the debugger with `use_repr=False`",
        ));
    }
    if classes.len() > 1 {
        let problem = format!("holds the runs of several classes: {classes:?}");
        return Err(refuse(path, problem, "give each run an empty `debug_path`"));
    }
    for (name, tensor) in &tensors {
        check_whole_prompt(path, name, tensor)?;
    }
    Trace::of_dump(path, "the transformers debugger", tensors, stage_of)
}

/// Each pass overwrites the files of the one before, and replay does not support padding.
fn check_whole_prompt(path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
    let values = |suffix| tensor.to_i64().filter(|_| name.ends_with(suffix)).unwrap_or_default();
    if values("_kwargs_attention_mask").contains(&0) {
        return Err(refuse(path, "holds a padded prompt", "run one prompt, with no padding"));
    }
    match values("_kwargs_position_ids")[..] {
        [start @ (1..), ..] => Err(refuse(
            path,
            format!(
                "holds a pass that starts at position {start}, as the last step of `generate` does"
            ),
            "call the model once, on the whole prompt",
        )),
        _ => Ok(()),
    }
}

fn stage_of(name: &str) -> Option<String> {
    let Some((_, name)) = name.split_once('.') else {
        return name.ends_with("_inputs_kwargs_pixel_values").then(|| PIXELS.into());
    };
    let module = |suffixes: [&str; 2]| {
        suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).map(canonical_name)
    };
    let stage = match module(["_inputs_args_0", "_inputs_kwargs_hidden_states"]) {
        Some(module) if known_names::kind(&module) == Some(StageKind::Embedding) => {
            return Some(IDS.into());
        }
        Some(module) => names::input_of(&module),
        None => module(["_outputs", "_outputs_0"])?,
    };
    names::is_stage(&stage).then_some(stage)
}
