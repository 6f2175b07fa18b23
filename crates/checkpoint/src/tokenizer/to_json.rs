//! Spells a vocabulary out as a tokenizer.json.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde_json::{Value, json};

use super::splitter::{byte_level, isolate};
use super::vocabulary::{Algorithm, Kind, Token, Vocabulary};
use crate::json::Object;

/// Bounds the search for a token's two halves.
const MAX_MERGED_BYTES: usize = 2048;

impl Vocabulary {
    pub fn to_json(&self) -> Value {
        let mut file = json!({
            "version": "1.0",
            "truncation": null,
            "padding": null,
            "added_tokens": self.added_tokens(),
            "normalizer": null,
            "pre_tokenizer": null,
            "post_processor": self.post_processor(),
        });
        if let Algorithm::Merges(splitter, merges) = &self.algorithm {
            let merges = merges.iter().filter_map(|merge| merge.split_once(' '));
            if !self.normalizers.is_empty() {
                file["normalizer"] = json!({"type": "Sequence", "normalizers": self.normalizers});
            }
            file["pre_tokenizer"] = splitter.to_json(self.space_prefix);
            file["decoder"] = byte_level(true);
            file["model"] = self.bpe(merges.collect(), splitter.ignore_merges);
            return file;
        }

        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = self.normalizers.clone();
        let mut decoders =
            vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.space_prefix {
            // Not `Metaspace`, which adds nothing to a text that starts with a space.
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        normalizers.push(replace(" ", "▁"));
        file["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
        file["decoder"] = json!({"type": "Sequence", "decoders": decoders});

        // An added token would have the space put before it too, so here symbols are split off
        // as words, and words that are tokens are taken whole.
        let symbols = self.of_kind(Kind::Symbol).filter(|_| self.space_prefix);
        let mut symbols: Vec<_> = symbols.collect();
        symbols.sort_by_key(|text| Reverse(text.len()));
        if !symbols.is_empty() {
            let escaped: Vec<_> = symbols.iter().map(|text| regex::escape(text)).collect();
            file["pre_tokenizer"] = isolate(&escaped.join("|"));
        }
        file["model"] = match (&self.algorithm, &self.ranked_merges) {
            (Algorithm::Unigram, _) => self.unigram(),
            (_, Some(merges)) => {
                self.bpe(merges.iter().filter_map(|merge| merge.split_once(' ')).collect(), false)
            }
            _ => self.bpe(self.merges_by_score(), !symbols.is_empty()),
        };
        if self.of_kind(Kind::Byte).next().is_some() {
            file["model"]["byte_fallback"] = true.into();
        }
        file
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.tokens.iter().filter(move |token| token.kind == kind).map(|token| token.text.as_str())
    }

    /// The tokens, less the filler that pads them to the embedding's rows.
    fn used(&self) -> &[Token] {
        let last = self.tokens.iter().rposition(|token| token.kind != Kind::Unused);
        &self.tokens[..last.map_or(0, |last| last + 1)]
    }

    fn added_tokens(&self) -> Vec<Value> {
        let is_added = |token: &Token| {
            token.kind.is_added() || token.kind == Kind::Symbol && !self.space_prefix
        };
        let entry = |(id, token): (usize, &Token)| {
            json!({
                "id": id,
                "content": token.text,
                "single_word": token.single_word,
                "lstrip": token.strip[0],
                "rstrip": token.strip[1],
                "normalized": token.normalized || token.kind == Kind::Symbol,
                "special": matches!(token.kind, Kind::Control | Kind::Unknown),
            })
        };
        self.tokens.iter().enumerate().filter(|(_, token)| is_added(token)).map(entry).collect()
    }

    fn post_processor(&self) -> Value {
        let ends = [("bos", self.add_bos), ("eos", self.add_eos)];
        let [bos, eos] = ends.map(|(name, add)| {
            self.special_text(name).filter(|_| add).map(|text| (text, self.special[name]))
        });
        let template = |sequence: &str, type_id: u32| {
            let mark = |(text, _)| json!({"SpecialToken": {"id": text, "type_id": type_id}});
            let text = json!({"Sequence": {"id": sequence, "type_id": type_id}});
            bos.map(mark).into_iter().chain([text]).chain(eos.map(mark)).collect::<Vec<_>>()
        };
        let entry = |(text, id): (&str, usize)| {
            (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}))
        };
        let (single, pair) = (template("A", 0), [template("A", 0), template("B", 1)].concat());
        let special: Object = bos.into_iter().chain(eos).map(entry).collect();
        json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special})
    }

    /// Added tokens are in `vocab` too: that alone keeps their ids where they are.
    fn bpe(&self, merges: Vec<(&str, &str)>, ignore_merges: bool) -> Value {
        let ids = self.used().iter().enumerate();
        let vocab: Object = ids.map(|(id, token)| (token.text.clone(), id.into())).collect();
        let on_bytes = matches!(self.algorithm, Algorithm::Merges(..));
        let mut model = json!({
            "type": "BPE",
            "unk_token": self.special_text("unk").filter(|_| !on_bytes),
            "fuse_unk": !on_bytes,
            "byte_fallback": false,
            "ignore_merges": ignore_merges,
        });
        (model["vocab"], model["merges"]) = (vocab.into(), json!(merges));
        model
    }

    fn unigram(&self) -> Value {
        // Only normal pieces may win on their score; the library derives the unknown's from the least.
        let normal = self.tokens.iter().filter(|token| token.kind == Kind::Normal);
        let least = normal.map(|token| token.score).fold(0.0, f32::min);
        let entry = |token: &Token| match token.kind {
            Kind::Normal | Kind::Symbol => json!([token.text, token.score]),
            _ => json!([token.text, least]),
        };
        let vocab: Vec<_> = self.used().iter().map(entry).collect();
        json!({"type": "Unigram", "unk_id": self.special.get("unk"), "vocab": vocab})
    }

    /// Every way to make a piece of two others, the best score first.
    fn merges_by_score(&self) -> Vec<(&str, &str)> {
        let pieces: HashSet<_> = self.of_kind(Kind::Normal).collect();
        let mut merges = Vec::new();
        let mergeable = |t: &&Token| t.kind == Kind::Normal && t.text.len() <= MAX_MERGED_BYTES;
        for token in self.tokens.iter().filter(mergeable) {
            let halves = token.text.char_indices().skip(1).map(|(at, _)| token.text.split_at(at));
            let known =
                halves.filter(|(left, right)| pieces.contains(left) && pieces.contains(right));
            merges.extend(known.map(|pair| (token.score, pair)));
        }
        // Among equal scores SentencePiece takes the leftmost pair, whose left half has grown most.
        merges.sort_by(|(a, (a_left, _)), (b, (b_left, _))| {
            b.total_cmp(a).then(b_left.len().cmp(&a_left.len()))
        });
        merges.into_iter().map(|(_, pair)| pair).collect()
    }
}
