//! Reduces a tokenizer.json to a vocabulary, and says what does not survive that.

use std::collections::HashMap;

use serde_json::Value;

use super::splitter::{SPLITTERS, Splitter};
use super::vocabulary::{Algorithm, Kind, Token, Vocabulary};

/// What a vocabulary cannot state about a tokenizer.
#[derive(Default)]
pub struct Gaps {
    /// Ordinary text gets other ids.
    pub losses: Vec<String>,
    /// Only unusual text does.
    pub corners: Vec<String>,
    /// The source's files disagree, and llama.cpp's converter follows another than transformers.
    pub disputes: Vec<String>,
}

/// The steps of a normalizer or a pre-tokenizer, with sequences flattened.
fn steps<'a>(step: &'a Value, list: &str) -> Vec<&'a Value> {
    match step[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None => [step].into_iter().filter(|step| !step.is_null()).collect(),
    }
}

impl Vocabulary {
    /// Fails, with the reason, if `file` is no kind of BPE that a vocabulary can state.
    pub fn from_json(file: &Value, gaps: &mut Gaps) -> Result<Self, String> {
        let model = &file["model"];
        let (Some(vocab), Some(merges)) = (model["vocab"].as_object(), model["merges"].as_array())
        else {
            return Err("it is not BPE".into());
        };
        let affixes = ["continuing_subword_prefix", "end_of_word_suffix"];
        if affixes.iter().any(|key| model[key].as_str().is_some_and(|affix| !affix.is_empty())) {
            return Err("it marks the parts of words".into());
        }
        let merges = merges.iter().filter_map(|merge| match merge.as_str() {
            Some(merge) => merge.split_once(' '),
            None => merge[0].as_str().zip(merge[1].as_str()),
        });

        let mut this = Self::new(Algorithm::Scores);
        let id = |id: &Value| id.as_u64().map_or(usize::MAX, |id| id as usize);
        let splitting = steps(&file["pre_tokenizer"], "pretokenizers");
        let normalizing = steps(&file["normalizer"], "normalizers");
        if splitting.iter().any(|step| step["type"] == "ByteLevel") {
            let splitter = Splitter::matching(&splitting, model["ignore_merges"] == true);
            let splitter = splitter.unwrap_or_else(|| {
                gaps.losses.push("llama.cpp has no name for the pre-tokenizer, and would split text as GPT-2 does".into());
                &SPLITTERS[0]
            });
            let merges = merges.map(|(left, right)| format!("{left} {right}"));
            this.algorithm = Algorithm::Merges(splitter, merges.collect());
            this.normalizers = normalizing.into_iter().cloned().collect();
            for (text, at) in vocab {
                this.place(id(at), Token::new(text, Kind::Normal))?;
            }
        } else {
            this.read_spaces(&normalizing, &splitting, gaps)?;
            let spelled = merges.clone().map(|(left, right)| format!("{left} {right}"));
            this.ranked_merges = Some(spelled.collect());
            let mut ranks = HashMap::new();
            for (rank, (left, right)) in merges.enumerate() {
                ranks.entry([left, right].concat()).or_insert(rank);
            }
            for (text, at) in vocab {
                let is_byte = text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
                let kind = match ranks.get(text) {
                    _ if model["unk_token"] == **text => Kind::Unknown,
                    None if is_byte => Kind::Byte,
                    _ => Kind::Normal,
                };
                let score = ranks.get(text).map_or(f32::MIN, |&rank| -1.0 - rank as f32);
                this.place(id(at), Token { score, ..Token::new(text, kind) })?;
            }
            let unknown = model["unk_token"].as_str().and_then(|text| this.id(text));
            this.special.extend(unknown.map(|id| ("unk", id)));
        }

        for added in file["added_tokens"].as_array().into_iter().flatten() {
            let kind = if added["special"] == true { Kind::Control } else { Kind::Added };
            let token = Token::new(added["content"].as_str().unwrap_or_default(), kind);
            let strip = ["lstrip", "rstrip"].map(|side| added[side] == true);
            this.place(
                id(&added["id"]),
                Token { strip, single_word: added["single_word"] == true, ..token },
            )?;
        }
        this.hide_duplicates();
        Ok(this)
    }

    /// Reads how spaces become ▁, in any of the ways that transformers has spelled it.
    fn read_spaces(
        &mut self,
        normalizing: &[&Value],
        splitting: &[&Value],
        gaps: &mut Gaps,
    ) -> Result<(), String> {
        let mut marked = false;
        for &step in normalizing {
            if step["prepend"] == "▁" {
                self.space_prefix = true;
            } else if step["pattern"]["String"] == " " && step["content"] == "▁" {
                marked = true;
            } else {
                self.normalizers.push(step.clone());
            }
        }
        for step in splitting {
            if step["type"] == "Metaspace" && step["replacement"] == "▁" {
                marked = true;
                if step["prepend_scheme"] != "never" && step["add_prefix_space"] != false {
                    self.space_prefix = true;
                    gaps.corners.push("llama.cpp puts a space before any text, even one that starts with a space or follows a special token".into());
                }
            // Gemma splits at spaces when none is left.
            } else if !(marked && step["pattern"]["String"] == " ") {
                gaps.losses
                    .push(format!("llama.cpp would skip the pre-tokenizer {}", step["type"]));
            }
        }
        if marked {
            Ok(())
        } else {
            Err("it works neither on bytes nor as SentencePiece does".into())
        }
    }
}
