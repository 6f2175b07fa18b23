//! Small random changes to a file, of the kinds that find the edges of a parser.

use fastrand::Rng;
use serde_json::{Value, json};

const EDGES: [u64; 16] = [
    0,
    1,
    2,
    3,
    7,
    8,
    32,
    127,
    255,
    4096,
    1 << 16,
    1 << 24,
    1 << 31,
    (1 << 32) - 1,
    1 << 63,
    u64::MAX,
];

/// Most changes fall in the first `reach` bytes, where a header is, or at the end, where a zip's is.
pub fn bytes(rng: &mut Rng, bytes: &mut Vec<u8>, reach: usize) {
    for _ in 0..1 << rng.usize(..3) {
        let Some(last) = bytes.len().checked_sub(1) else { return };
        let at = match rng.u8(..8) {
            0 => rng.usize(..=last),
            1 => last - rng.usize(..=last.min(2000)),
            2 | 3 => rng.usize(..=last.min(reach / 16)),
            _ => rng.usize(..=last.min(reach)),
        };
        let (edge, room) = (EDGES[rng.usize(..EDGES.len())], bytes.len() - at);
        let length = rng.usize(1..=room.min(24));
        match rng.u8(..16) {
            0..3 => bytes[at] ^= 1 << rng.u8(..8),
            3..5 => bytes[at] = rng.u8(..),
            5..7 => bytes[at] = bytes[at].wrapping_add_signed(rng.i8(-4..=4)),
            7..10 => {
                let width = room.min(1 << rng.usize(..4));
                bytes[at..at + width].copy_from_slice(&edge.to_le_bytes()[..width]);
            }
            10 | 11 => {
                let digit =
                    bytes[at..].iter().position(u8::is_ascii_digit).map_or(at, |next| at + next);
                bytes[digit] = rng.u8(b'0'..=b'9');
            }
            12 => bytes.copy_within(at..at + length, rng.usize(..=(last + 1 - length).min(reach))),
            13 => drop(bytes.drain(at..at + length)),
            14 => drop(bytes.splice(at..at, edge.to_string().bytes())),
            _ => bytes.truncate(at),
        }
    }
}

/// Every key and value in `value`, at any depth.
pub fn entries(value: &Value, all: &mut Vec<(String, Value)>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        all.push((key.clone(), inner.clone()));
        entries(inner, all);
    }
}

/// Changes `value`, often with one of the `known` entries of other files, so that it still parses.
pub fn json(rng: &mut Rng, value: &mut Value, known: &[(String, Value)]) {
    let (key, other) = &known[rng.usize(..known.len())];
    match value {
        Value::Object(object) if !object.is_empty() && rng.u8(..32) > 0 => {
            let own = object.keys().nth(rng.usize(..object.len())).unwrap().clone();
            let nested =
                object.iter().filter(|(_, inner)| inner.is_object()).map(|(key, _)| key.clone());
            match (rng.u8(..10), rng.choice(nested.collect::<Vec<_>>())) {
                (0, _) => drop(object.remove(&own)),
                (1 | 2, _) => drop(object.insert(key.clone(), other.clone())),
                (3, _) => {
                    let alike: Vec<_> = known.iter().filter(|(key, _)| *key == own).collect();
                    object[&own] = rng.choice(alike).map_or(other, |(_, alike)| alike).clone();
                }
                (4..7, Some(nested)) => json(rng, &mut object[&nested], known),
                _ => json(rng, &mut object[&own], known),
            }
        }
        Value::Array(items) if !items.is_empty() && rng.u8(..8) > 0 => {
            let at = rng.usize(..items.len());
            match rng.u8(..4) {
                0 => drop(items.remove(at)),
                1 => items.push(items[at].clone()),
                _ => json(rng, &mut items[at], known),
            }
        }
        Value::Bool(flag) if rng.u8(..8) > 0 => *flag ^= true,
        Value::Number(number) if rng.bool() => {
            let near = number.as_i64().map(|n| {
                [n.saturating_add(1), n.saturating_sub(1), n.saturating_mul(2), n / 2]
                    [rng.usize(..4)]
            });
            *value = near.map_or(json!(10f64.powi(rng.i32(-50..50))), Value::from);
        }
        _ if rng.bool() => *value = json!(EDGES[rng.usize(..EDGES.len())]),
        _ => {
            let odd = [
                json!(null),
                json!(-1),
                json!(0.5),
                json!(1e308),
                json!(""),
                json!("é"),
                json!([]),
                json!({}),
                other.clone(),
            ];
            *value = odd[rng.usize(..odd.len())].clone();
        }
    }
}
