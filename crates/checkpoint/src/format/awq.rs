//! AWQ's GEMM layout, as AutoAWQ writes it.
//!
//! ```text
//! qweight I32 [in, out/8]      nibbles 0…7 of word c hold outputs 8c + (0,2,4,6,1,3,5,7)
//! qzeros  I32 [groups, out/8]  packed alike; 0…15, with no offset
//! scales  F16 [groups, out]
//! ```

use serde_json::json;

use super::{Codec, Reader, Reading, float_type_of, floats, object};
use crate::bits::transpose;
use crate::config::Config;
use crate::container::{Spec, Store};
use crate::family::canonical_name;
use crate::json::Object;
use crate::{
    Class, Code, Dtype, Error, FloatType, Granularity, Ledger, Module, Quantized, Result, Role,
    Scheme, Tensor,
};

const NIBBLE_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

pub struct Settings {
    granularity: Granularity,
    skipped: Vec<String>,
}

impl Settings {
    pub fn read(block: &Config) -> Result<Self> {
        block.pass_over(&[
            "zero_point",
            "do_fuse",
            "fuse_max_seq_len",
            "modules_to_fuse",
            "exllama_config",
        ]);
        if block.get::<u64>("bits")?.is_some_and(|bits| bits != 4) {
            return Err(block.unsupported("bits", "AWQ's GEMM layout has 4 bits"));
        }
        for key in ["version", "format"] {
            if block.get::<String>(key)?.is_some_and(|layout| !layout.eq_ignore_ascii_case("gemm"))
            {
                return Err(block.unsupported(key, "only AWQ's `gemm` layout is read"));
            }
        }
        if block.get::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
            return Err(block.unsupported("backend", "only AutoAWQ's `gemm` layout is read"));
        }
        let granularity = match block.get::<i64>("group_size")? {
            Some(-1) => Granularity::Channel,
            _ => Granularity::Group(block.size("group_size")?.unwrap_or(128)),
        };
        Ok(Self { granularity, skipped: block.get("modules_to_not_convert")?.unwrap_or_default() })
    }
}

impl Reader for Settings {
    fn read(&self, stored: &Role, store: &Store, ledger: &mut Ledger) -> Result<Reading> {
        let name = &stored.name;
        if stored.class != Class::Linear || store.spec(&format!("{name}.qweight")).is_none() {
            let expected = stored.class == Class::Linear
                && Role { name: canonical_name(name), ..stored.clone() }.is_projection();
            let listed = self.skipped.iter().any(|skipped| name.contains(skipped));
            if expected && !listed && store.spec(&format!("{name}.weight")).is_some() {
                ledger.unexpectedly_dense.push(name.clone());
            }
            return Ok(Reading::default());
        }
        if !stored.shape[0].is_multiple_of(8) {
            return Err(Error::tensor(
                name,
                "is packed as AWQ, but its outputs are no multiple of 8",
            ));
        }
        let scheme = Scheme {
            zero_point: true,
            ..Scheme::new(
                Code::Int(4),
                self.granularity,
                float_type_of(store, &format!("{name}.scales")),
            )
        };
        Ok(Reading { quantized: Some((&Gemm, scheme)), ..Reading::default() })
    }
}

pub fn adapt(role: &Role, scheme: Scheme) -> Result<Scheme, String> {
    let [rows, cols] = role.shape;
    if role.class == Class::Embedding || role.name == Role::HEAD {
        return Err("AWQ keeps the embedding and the head in floats".into());
    }
    if scheme.code != Code::Int(4) {
        return Err("AWQ holds only 4-bit integers".into());
    }
    if scheme.group_index {
        return Err("AWQ has no group index".into());
    }
    if !rows.is_multiple_of(8) {
        return Err(format!("AWQ packs outputs in eights, and it has {rows}"));
    }
    match scheme.granularity {
        Granularity::Channel => {}
        Granularity::Group(size) if cols.is_multiple_of(size) => {}
        _ => return Err("AWQ needs whole groups along each row".into()),
    }
    Ok(Scheme { scale_type: FloatType::F16, zero_point: true, ..scheme })
}

pub fn config(modules: &[Module]) -> Result<Object> {
    let group_size = |module: &Module| match module.encoding.scheme()?.granularity {
        Granularity::Group(size) => Some(size as i64),
        _ => Some(-1),
    };
    let mut sizes: Vec<_> = modules.iter().filter_map(group_size).collect();
    sizes.dedup();
    let [size] = sizes[..] else {
        let hint = "AWQ has one group size for all modules; use `--to compressed-tensors`";
        return Err(Error::unsupported("writing mixed group sizes as AWQ", hint));
    };
    let dense =
        modules.iter().filter(|m| m.role.class == Class::Linear && m.encoding.scheme().is_none());
    let skipped: Vec<_> = dense.map(|module| module.role.name.as_str()).collect();
    Ok(object(json!({
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": size,
        "zero_point": true,
        "modules_to_not_convert": skipped,
    })))
}

pub struct Gemm;

impl Codec for Gemm {
    fn specs(&self, scheme: Scheme, shape: [usize; 2]) -> Vec<Spec> {
        let [rows, groups] = scheme.grid(shape);
        vec![
            Spec::new("qweight", Dtype::I32, &[shape[1], rows / 8]),
            Spec::new("qzeros", Dtype::I32, &[groups, rows / 8]),
            Spec::new("scales", scheme.scale_type.dtype(), &[groups, rows]),
        ]
    }

    fn decode(
        &self,
        scheme: Scheme,
        shape: [usize; 2],
        tensors: Vec<Tensor>,
    ) -> Result<Quantized, String> {
        let [codes, zeros] = [0, 1].map(|i| transpose(&unpack(&tensors[i].data), shape[0]));
        let scales = transpose(&floats(&tensors[2]), shape[0]);
        Ok(Quantized::new(shape, scheme, &codes, scales, Some(zeros), None))
    }

    fn encode(&self, weight: &Quantized) -> Vec<Tensor> {
        let ([rows, cols], [_, groups]) = (weight.shape, weight.scheme.grid(weight.shape));
        let zeros = weight.zeros.as_ref().expect("`adapt` spells out the zero points");
        vec![
            Tensor::new(Dtype::I32, &[cols, rows / 8], pack(&transpose(&weight.codes(), cols))),
            Tensor::new(Dtype::I32, &[groups, rows / 8], pack(&transpose(zeros, groups))),
            Tensor::from_f32(
                weight.scheme.scale_type,
                &[groups, rows],
                &transpose(&weight.scales, groups),
            ),
        ]
    }
}

fn unpack(words: &[u8]) -> Vec<u8> {
    let mut values = vec![0; words.len() * 2];
    for (&word, eight) in words.as_chunks().0.iter().zip(values.as_chunks_mut::<8>().0) {
        for (nibble, output) in NIBBLE_ORDER.into_iter().enumerate() {
            eight[output] = (u32::from_le_bytes(word) >> (4 * nibble)) as u8 & 15;
        }
    }
    values
}

fn pack(values: &[u8]) -> Vec<u8> {
    let word = |eight: &[u8; 8]| {
        NIBBLE_ORDER.iter().rev().fold(0, |word, &output| word << 4 | u32::from(eight[output]))
    };
    values.as_chunks().0.iter().flat_map(|eight| word(eight).to_le_bytes()).collect()
}
