//! What a server says of itself, and of a prompt, on routes that generate nothing.

use bloomery_checkpoint::internal::some_of;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::{Client, Trouble};
use super::probes::Prompt;
use super::reply::ids_in;
use crate::Result;

/// Q4_0 and Q4_K take 4.5 bits for each weight, of which this much is their scales'.
const SCALE_BITS: f64 = 0.5;
const COMMONEST_BITS: f64 = 4.5;
const FLOAT_BITS: u8 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Software {
    LlamaCpp,
    Ollama,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct About {
    pub software: Software,
    pub served_model: String,
    /// The fewest bits that the codes of its layers' weights may have, or 16 for floats.
    pub weight_bits: Option<u8>,
    /// The most tokens that it takes.
    pub context: Option<usize>,
    /// The adapters that it serves under other names.
    #[serde(default)]
    pub adapters: Vec<String>,
}

/// How the server would run a prompt.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stated {
    Ids(Vec<u32>),
    Text(String),
}

/// The reply of a route that the server need not have.
fn optional(client: &Client, url: &str, request: Option<Value>) -> Result<Value> {
    match client.send(url, request.as_ref(), 0) {
        Ok(reply) => Ok(reply),
        Err(Trouble::Refused { .. }) => Ok(Value::Null),
        Err(Trouble::Fatal(error)) => Err(error),
    }
}

impl About {
    /// `reference` is the model's name, for a server that has several or lists none.
    pub fn ask(client: &Client, asked_for: Option<&str>, reference: &str) -> Result<Self> {
        let listing = optional(client, &client.api("models"), None)?;
        let listed = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
        let names: Vec<_> = listed.iter().filter_map(|model| model["id"].as_str()).collect();
        let stem = |name: &str| {
            let name = name.trim_end_matches('/').trim_end_matches(":latest");
            name.rsplit('/').next().unwrap_or(name).to_lowercase()
        };
        let like = |name: &str| {
            let alike: Vec<_> = names.iter().filter(|own| stem(own) == stem(name)).collect();
            names.iter().find(|own| **own == name).or((alike.len() == 1).then(|| alike[0])).copied()
        };
        let served = match (asked_for, &names[..]) {
            (Some(name), _) | (None, &[name]) => name,
            (None, []) => reference,
            (None, _) => like(reference).ok_or_else(|| {
                let problem = format!("serves several models: {}", some_of(&names, 8));
                client.error(problem, "choose one with `--served-model`")
            })?,
        };
        let id = like(served).or((names.len() == 1).then(|| names[0]));
        let entry = listed.iter().find(|model| model["id"].as_str() == id).unwrap_or(&Value::Null);
        let software = match entry["owned_by"].as_str() {
            Some("llamacpp") => Software::LlamaCpp,
            _ if optional(client, &client.own("api/version"), None)?["version"].is_string() => {
                Software::Ollama
            }
            _ => Software::Other,
        };
        let context = entry["meta"]["n_ctx"].as_u64().or(entry["max_model_len"].as_u64());
        let adapters = listed.iter().filter(|model| model["parent"] == served);
        Ok(Self {
            software,
            served_model: served.into(),
            weight_bits: bits_by_size(&entry["meta"]),
            context: context.map(|tokens| tokens as usize),
            adapters: adapters.filter_map(|model| Some(model["id"].as_str()?.into())).collect(),
        })
    }

    /// Ollama tells of a model once that has been loaded.
    pub fn complete(&mut self, client: &Client) -> Result<()> {
        if self.software != Software::Ollama {
            return Ok(());
        }
        let running = optional(client, &client.own("api/ps"), None)?;
        let names = [self.served_model.clone(), format!("{}:latest", self.served_model)];
        let mut models = running["models"].as_array().into_iter().flatten();
        if let Some(model) = models.find(|model| names.iter().any(|name| model["name"] == *name)) {
            self.weight_bits =
                model["details"]["quantization_level"].as_str().and_then(bits_by_name);
            self.context = model["context_length"].as_u64().map(|tokens| tokens as usize);
        }
        Ok(())
    }

    pub fn stated(&self, client: &Client, prompt: &Prompt) -> Result<Option<Stated>> {
        let tokenize = |text: &str| -> Result<_> {
            // llama.cpp reads the first two fields, and vLLM and SGLang the others.
            let request = json!({"content": text, "add_special": true, "prompt": text, "model": self.served_model});
            let reply = optional(client, &client.own("tokenize"), Some(request))?;
            Ok(ids_in(&reply["tokens"]).map(Stated::Ids))
        };
        let chat = |messages| json!({"model": self.served_model, "messages": messages});
        match (self.software, prompt) {
            (Software::LlamaCpp, Prompt::Chat(messages)) => {
                let reply = optional(client, &client.own("apply-template"), Some(chat(messages)))?;
                reply["prompt"].as_str().map_or(Ok(None), tokenize)
            }
            (Software::Ollama, Prompt::Chat(messages)) => {
                let mut request = chat(messages);
                // A release that lacks the first field would generate.
                (request["_debug_render_only"], request["max_tokens"]) = (true.into(), 1.into());
                let reply = optional(client, &client.api("chat/completions"), Some(request))?;
                let text = reply["_debug_info"]["rendered_template"].as_str();
                Ok(text.map(|text| Stated::Text(text.into())))
            }
            (Software::LlamaCpp | Software::Other, Prompt::Text(text)) => tokenize(text),
            _ => Ok(None),
        }
    }
}

/// From llama.cpp's size of the weights. The embedding may have all 16 bits.
fn bits_by_size(meta: &Value) -> Option<u8> {
    let number = |key: &str| meta[key].as_f64().filter(|number| *number > 0.0);
    let mean = 8.0 * number("size")? / number("n_params")?;
    let share = number("n_vocab")? * number("n_embd")? / number("n_params")?;
    let layers = (mean - f64::from(FLOAT_BITS) * share) / (1.0 - share);
    let codes = layers.max(mean.min(COMMONEST_BITS)) - SCALE_BITS;
    Some(if mean >= f64::from(FLOAT_BITS) { FLOAT_BITS } else { codes.clamp(2.0, 8.0) as u8 })
}

/// From a type's name, such as `Q4_K_M`, `IQ2_XS` or `BF16`.
fn bits_by_name(name: &str) -> Option<u8> {
    let bits: u8 = name.split(|c: char| !c.is_ascii_digit()).find_map(|run| run.parse().ok())?;
    Some(if bits >= FLOAT_BITS { FLOAT_BITS } else { bits.clamp(2, 8) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_embedding_does_not_pass_for_precise_layers() {
        let bits = |size: f64, params: f64, vocabulary: u32, width: u32| {
            let meta =
                json!({"size": size, "n_params": params, "n_vocab": vocabulary, "n_embd": width});
            bits_by_size(&meta)
        };
        assert_eq!(bits(269_100_288.0, 134_515_008.0, 49_152, 576), Some(16));
        // Layers in Q4_0, beside an F16 embedding that is most of the model.
        assert_eq!(bits(392e6, 268e6, 262_144, 640), Some(4));
        assert_eq!(bits(8.53e9, 8.03e9, 128_256, 4096), Some(7));
        assert_eq!(bits(3.17e9, 8.03e9, 128_256, 4096), Some(2));
    }

    #[test]
    fn types_are_read_by_their_first_number() {
        let bits = ["Q4_K_M", "IQ1_S", "BF16", "F32", "MXFP4", "unknown"].map(bits_by_name);
        assert_eq!(bits, [Some(4), Some(2), Some(16), Some(16), Some(4), None]);
    }
}
