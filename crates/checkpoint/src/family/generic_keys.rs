//! The config keys that transformers' shared code heeds in a model of any family, although no
//! family's own class names them.

use serde_json::{Value, json};

use crate::Result;
use crate::config::Config;

const CAUSAL: &str = "attention must be causal";

/// Refuses each such key that the family has not read, unless its value changes nothing.
pub fn check(config: &Config) -> Result<()> {
    let refused = [
        // masking_utils.py. Gemma has a name of its own for this, which llama.cpp takes from any family.
        ("is_causal", json!(true), CAUSAL),
        ("use_bidirectional_attention", json!(false), CAUSAL),
        // cache_utils.py
        ("attention_chunk_size", Value::Null, "attention in chunks is not implemented"),
        ("num_kv_shared_layers", json!(0), "each layer must have a KV cache of its own"),
        // configuration_utils.py
        ("per_layer_config", json!({}), "settings that override one layer's are not implemented"),
        (
            "configuration_files",
            json!([]),
            "transformers picks one of these files by its version; save that one as config.json",
        ),
    ];
    let unread = config.unread();
    for (key, harmless, hint) in refused {
        let is_unread = unread.iter().any(|path| path.rsplit('.').next() == Some(key));
        if config.raw(key).is_some_and(|value| is_unread && *value != harmless) {
            return Err(config.unsupported(key, hint));
        }
    }
    if config.is_null("is_causal") {
        let hint = "transformers' masks take null for false; set it to true, or remove it";
        return Err(config.unsupported("is_causal", hint));
    }
    Ok(())
}
