//! Tells an old model's files from the user's, in a folder that `--force` writes to.

use std::path::Path;
use std::sync::LazyLock;

use bloomery_checkpoint::internal::container::shards;
use bloomery_checkpoint::internal::{file, hashing, hub, json, record};
use regex::Regex;

use crate::side_files::TEMPLATES;

/// Whatever a record says, these are the model in their folder.
const ALWAYS: [&str; 3] = ["config.json", "model.safetensors", record::NAME];

/// The files that engines read as part of a model, and the notes that quantizers leave. One that
/// stays may be taken for the new model's.
static MODEL_FILE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) ^ (
        (model | pytorch_model | tf_model | flax_model | consolidated)
            (\.safetensors)? (-[0-9]+-of-[0-9]+ | \.[0-9]{2})?
            \. (safetensors | bin | pth | h5 | msgpack) (\.index\.json)?
        | (config | generation_config | params | bloomery) \.json
        | (quant | quantize | hf_quant | quantization | processor | (video_)?preprocessor) _config\.json
        | (tokenizer | tokenizer_config | special_tokens_map | added_tokens | vocab | tekken) \.json
        | tokenizer\.model (\.v[0-9]\w*)? | spiece\.model | merges\.txt | vocab\.txt | \w+\.tiktoken
        | chat_template\.(jinja | json) | additional_chat_templates
        | (configuration | modeling | tokenization | (image_|video_)?processing) _\w+\.py
        | recipe\.yaml | quant_log\.csv
    ) $";
    Regex::new(pattern).expect("valid pattern")
});

/// Whether an engine would read `name` as part of the model in its folder.
pub fn is_model_file(name: &str) -> bool {
    MODEL_FILE.is_match(name)
}

/// Those of `names` in `folder` that are its model's. A record lists them, though an edited licence
/// or card has become the user's. Without one, they go by their names.
pub fn files(folder: &Path, names: &[String]) -> Vec<String> {
    let is_index = |name: &&String| is_model_file(name) && name.ends_with(".index.json");
    // The model may be damaged, which is a reason to replace it.
    let indexed: Vec<_> = names
        .iter()
        .filter(is_index)
        .flat_map(|name| shards(&folder.join(name)))
        .flatten()
        .collect();
    let (recorded, scripts) = (record::hashes(folder).ok().flatten(), named_scripts(folder));
    let parts = hub::part_folders(folder).unwrap_or_default();
    let is_as_written =
        |path: &Path, hash: &String| hashing::hash(path, |_| true).is_ok_and(|now| now == *hash);
    let is_own = |name: &&String| {
        let path = folder.join(name);
        if path.is_dir() {
            let are_templates = |all: Vec<String>| all.iter().all(|name| name.ends_with(".jinja"));
            let is_recorded = |inner: &String| {
                let hash = recorded.as_ref().and_then(|all| all.get(&format!("{name}/{inner}")));
                hash.is_some_and(|hash| is_as_written(&path.join(inner), hash))
            };
            return file::list(&path).is_ok_and(|all| match *name == TEMPLATES {
                true => are_templates(all),
                false if all.is_empty() => parts.contains(name),
                false => all.iter().all(is_recorded),
            });
        }
        if ALWAYS.contains(&name.as_str()) || is_index(name) || indexed.contains(name) {
            return true;
        }
        match &recorded {
            Some(all) => {
                all.get(*name).is_some_and(|hash| is_model_file(name) || is_as_written(&path, hash))
            }
            None if name.ends_with(".py") => scripts.contains(name),
            None => is_model_file(name),
        }
    };
    names.iter().filter(is_own).cloned().collect()
}

/// The files of the classes in the model's `auto_map`s. No other script is ever loaded by itself.
fn named_scripts(folder: &Path) -> Vec<String> {
    let configs = ["config.json", "tokenizer_config.json", "preprocessor_config.json"];
    let maps = configs.map(|name| json::read(&folder.join(name)).ok()?.remove("auto_map"));
    let classes = maps.into_iter().flatten().flat_map(|map| {
        let text = map.to_string();
        let modules = text.split('"').filter_map(|class| class.split_once('.'));
        modules.map(|(module, _)| format!("{module}.py")).collect::<Vec<_>>()
    });
    classes.collect()
}

/// Whether `path` holds the record of a conversion, or nothing.
pub fn is_record(path: &Path) -> bool {
    // A record may be too damaged to parse, and starts with its format and bloomery's version.
    let is_start = |head: Vec<u8>| {
        let text: String = String::from_utf8_lossy(&head).split_whitespace().collect();
        text.is_empty() || (text.starts_with("{\"format\":") && text.contains("\"bloomery\":"))
    };
    !path.exists() || file::head(path, 256).is_ok_and(is_start)
}
