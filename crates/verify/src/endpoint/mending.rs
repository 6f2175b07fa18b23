//! Some servers' entries are not the tokens that they generated. The reply's text says which were.

use bloomery_checkpoint::internal::Tokenizer;

use super::reply::{Entry, Reply, Token};
use super::spelling::{ids_after_text, spelling};
use crate::Result;

/// A character has at most four bytes, so a reply that ends inside one leaves out three tokens.
const MAX_UNFINISHED: usize = 3;

pub fn mend(reply: &mut Reply, tokenizer: &Tokenizer, is_greedy: bool) -> Result<()> {
    if reply.echoed == 0 {
        split_characters(reply, tokenizer)?;
        if is_greedy {
            find_choices(reply, tokenizer)?;
        }
    }
    Ok(())
}

fn id_of(token: &Token) -> Option<u32> {
    if let Token::Id(id) = token { Some(*id) } else { None }
}

/// llama.cpp gives one entry for the tokens of one character: the last one's, with the text of all.
fn split_characters(reply: &mut Reply, tokenizer: &Tokenizer) -> Result<()> {
    let Some(count) = reply.output_tokens.filter(|&count| count > reply.entries.len()) else {
        return Ok(());
    };
    let mut all = Vec::new();
    for entry in &reply.entries {
        let ids = if entry.text.is_ascii() {
            Vec::new()
        } else {
            ids_after_text(tokenizer, &entry.text)?
        };
        if let Some((_, earlier)) =
            ids.split_last().filter(|(last, _)| entry.token == Token::Id(**last))
        {
            let hidden =
                |&id| Entry { token: Token::Id(id), text: String::new(), logprobs: Vec::new() };
            all.extend(earlier.iter().map(hidden));
        }
        all.push(entry.clone());
    }
    let unfinished =
        if reply.text.ends_with(char::REPLACEMENT_CHARACTER) { MAX_UNFINISHED } else { 0 };
    if (all.len()..=all.len() + unfinished).contains(&count) {
        (reply.output_tokens, reply.entries) = (Some(all.len()), all);
    }
    Ok(())
}

/// mlx-lm names each entry by the first of its candidates, which are in no order.
fn find_choices(reply: &mut Reply, tokenizer: &Tokenizer) -> Result<()> {
    let is_first = |entry: &Entry| entry.logprobs.first().is_some_and(|own| own.0 == entry.token);
    let ids: Option<Vec<_>> = reply.entries.iter().map(|entry| id_of(&entry.token)).collect();
    let Some(ids) = ids.filter(|_| reply.entries.iter().all(is_first)) else { return Ok(()) };
    let is_beaten =
        |entry: &Entry| entry.logprobs[1..].iter().any(|own| own.1 >= entry.logprobs[0].1);
    if !reply.entries.iter().any(is_beaten) || tokenizer.decode(&ids)?.trim() == reply.text.trim() {
        return Ok(());
    }
    let (anchor, mut rest) = (tokenizer.encode_bare("a")?, reply.text.trim_start());
    for (at, entry) in reply.entries.iter_mut().enumerate() {
        let best = entry.logprobs.iter().map(|own| own.1).fold(f32::NEG_INFINITY, f32::max);
        let tied: Vec<_> = entry.logprobs.iter().filter(|own| own.1 == best).collect();
        let shown = |token: &Token| {
            let text = spelling(tokenizer, &anchor, id_of(token)?)?;
            rest.strip_prefix(if at == 0 { text.trim_start() } else { &text })
        };
        let fitting = tied.iter().filter_map(|own| Some((&own.0, shown(&own.0)?)));
        (entry.token, rest) = match (fitting.min_by_key(|(_, rest)| rest.len()), &tied[..]) {
            (Some((token, rest)), _) => (token.clone(), rest),
            // The text lacks special tokens and reasoning.
            (None, [only]) => (only.0.clone(), rest),
            _ => (Token::Text(String::new()), rest),
        };
        entry.text.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bloomery_checkpoint::Model;
    use serde_json::{Value, json};

    use super::*;

    fn tokenizer() -> Tokenizer {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/llama");
        Model::open(folder.as_ref()).unwrap().tokenizer().unwrap().unwrap()
    }

    fn mended(text: &str, entries: Value, count: usize) -> Vec<u32> {
        let choice = json!({"text": text, "logprobs": {"content": entries}});
        let reply = json!({"choices": [choice], "usage": {"completion_tokens": count}});
        let mut reply = Reply::read(&reply).unwrap();
        mend(&mut reply, &tokenizer(), true).unwrap();
        reply.entries.iter().filter_map(|entry| id_of(&entry.token)).collect()
    }

    #[test]
    fn the_tokens_of_one_character_get_an_entry_each() {
        let ids = tokenizer().encode_bare("語").unwrap();
        let entry = json!({"id": ids[2], "token": "語", "logprob": -1.0});
        assert_eq!(mended("語語\u{fffd}", json!([entry, entry]), 7), ids.repeat(2));
    }

    #[test]
    fn unordered_candidates_give_the_likeliest_and_the_text_breaks_a_tie() {
        let [x, y, z] = ["x", "y", "z"].map(|text| tokenizer().token_id(text).unwrap());
        let entry = |candidates: [(u32, f32); 2]| {
            let top = candidates.map(|(id, logprob)| json!({"id": id, "logprob": logprob}));
            json!({"id": candidates[0].0, "logprob": candidates[0].1, "top_logprobs": top})
        };
        let entries = json!([entry([(x, -2.0), (y, -1.0)]), entry([(x, -1.0), (z, -1.0)])]);
        assert_eq!(mended("yz", entries.clone(), 2), [y, z]);
        // vLLM lists its choice first, be that the likeliest or not.
        assert_eq!(mended("xx", entries, 2), [x, x]);
    }
}
