//! Tells an old model's files from the user's, in a folder that `--force` writes to.

use std::path::Path;
use std::sync::LazyLock;

use bloomery_checkpoint::internal::container::shards;
use bloomery_checkpoint::internal::{file, hashing, record};
use regex::Regex;

/// The one folder that belongs to a model.
const TEMPLATES: &str = "additional_chat_templates";

/// The files that engines read as part of a model, and the notes that quantizers leave. One that
/// stayed would be taken for the new model's.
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

/// Those of `names` in `folder` that are its model's: by their names, by its index, or because its
/// record shows that a conversion wrote them and that they have not been edited.
pub fn files(folder: &Path, names: &[String]) -> Vec<String> {
    let indexes = names.iter().filter(|name| is_model_file(name) && name.ends_with(".index.json"));
    // The model may be damaged, which is a reason to replace it.
    let indexed: Vec<_> = indexes.flat_map(|name| shards(&folder.join(name))).flatten().collect();
    let recorded = record::hashes(folder).ok().flatten().unwrap_or_default();
    let is_own = |name: &&String| {
        let path = folder.join(name);
        if path.is_dir() {
            let are_templates = |all: Vec<String>| all.iter().all(|name| name.ends_with(".jinja"));
            return *name == TEMPLATES && file::list(&path).is_ok_and(are_templates);
        }
        let is_as_written = |hash| hashing::hash(&path, |_| true).is_ok_and(|now| &now == hash);
        is_model_file(name)
            || indexed.contains(name)
            || recorded.get(*name).is_some_and(is_as_written)
    };
    names.iter().filter(is_own).cloned().collect()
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
