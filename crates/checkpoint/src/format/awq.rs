//! AWQ's GEMM layout, as AutoAWQ writes it.
//!
//! ```text
//! qweight I32 [in, out/8]      nibbles 0…7 of word c hold outputs 8c + (0,2,4,6,1,3,5,7)
//! qzeros  I32 [groups, out/8]  packed alike; 0…15, with no offset
//! scales  F16 [groups, out]
//! ```

use rayon::prelude::*;
use serde_json::{Value, json};

use super::output::{
    NO_GROUP_INDEX, Writer, asymmetric, caveat, float_linears, gcd, gptqmodel_caveat, group_size,
    integer_obstacle, whole_group,
};
use super::skip_list::{SkipList, is_usually_quantized};
use super::{Candidate, Codec, Fit, Reader, Reading, Site, float_type_of, floats, object};
use crate::bits::{transpose, transpose_words};
use crate::config::Config;
use crate::container::Spec;
use crate::json::Object;
use crate::{
    Class, Dtype, Error, FloatType, Granularity, Ledger, Module, Quantized, Result, Role, Scheme,
    Tensor,
};

const NIBBLE_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

pub struct Settings {
    granularity: Granularity,
    skipped: SkipList,
}

impl Settings {
    pub fn read(block: &Config) -> Result<Self> {
        block.pass_over(&[
            "zero_point",
            "dynamic",
            "do_fuse",
            "fuse_max_seq_len",
            "modules_to_fuse",
            "exllama_config",
        ]);
        if block.get::<u64>("bits")?.is_some_and(|bits| bits != 4) {
            return Err(block.unsupported("bits", "AWQ's GEMM layout has 4 bits"));
        }
        for key in ["version", "format", "checkpoint_format"] {
            block.one_of(key, &["gemm"])?;
        }
        if block.get::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
            return Err(block.unsupported("backend", "only AutoAWQ's `gemm` layout is read"));
        }
        let granularity = block.group("group_size")?.unwrap_or(Granularity::Group(128));
        Ok(Self { granularity, skipped: SkipList::read(block, "modules_to_not_convert")? })
    }
}

impl Reader for Settings {
    fn read(&self, site: &Site, ledger: &mut Ledger) -> Result<Reading> {
        if !self.skipped.check(site, "qweight", ledger) {
            return Ok(Reading::default());
        }
        if !site.role.shape[0].is_multiple_of(8) {
            let problem = "is packed as AWQ, but its outputs are no multiple of 8";
            return Err(Error::tensor(&site.role.name, problem));
        }
        let scheme =
            asymmetric(4, self.granularity, float_type_of(site.store, &site.key("scales")));
        Ok(Reading { quantized: Some((&Gemm, scheme)), ..Reading::default() })
    }
}

/// The one scheme that all modules have.
pub struct Shared(Scheme);

fn holds(role: &Role) -> bool {
    role.class == Class::Linear && role.name != Role::HEAD && role.shape[0].is_multiple_of(8)
}

impl Shared {
    /// A group splits into smaller ones exactly, so the size is one that divides them all.
    pub fn of(all: &[Candidate]) -> Self {
        let held = || all.iter().filter(|candidate| holds(candidate.role));
        let by_row = held()
            .all(|c| group_size(c.scheme).is_none() && integer_obstacle(c.scheme, 4).is_none());
        let size = held().map(|c| whole_group(c.role, c.scheme)).fold(0, gcd);
        let granularity = if by_row { Granularity::Channel } else { Granularity::Group(size) };
        Self(asymmetric(4, granularity, FloatType::F16))
    }
}

impl Writer for Shared {
    fn fit(&self, role: &Role, scheme: Scheme) -> Fit {
        match integer_obstacle(scheme, 4) {
            _ if !holds(role) => Fit::Floats,
            Some(reason) => Fit::Requantize(self.0, reason),
            None if scheme.group_index => Fit::Requantize(self.0, NO_GROUP_INDEX),
            None => Fit::Codes(self.0),
        }
    }

    fn codec(&self, _: &Module, _: Scheme) -> &'static dyn Codec {
        &Gemm
    }

    fn config(&self, modules: &[Module], _: Option<&Value>) -> Object {
        let mut block = object(json!({
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": group_size(self.0).map_or(-1, |size| size as i64),
            "zero_point": true,
            "modules_to_not_convert": float_linears(modules),
        }));
        // GPTQModel reads no skip list, only GPTQ's `dynamic`.
        let skipped = modules
            .iter()
            .filter(|m| m.encoding.scheme().is_none() && is_usually_quantized(&m.role));
        let rules: Object =
            skipped.map(|m| (format!("-:^{}$", regex::escape(&m.role.name)), json!({}))).collect();
        block.extend((!rules.is_empty()).then(|| ("dynamic".into(), rules.into())));
        block
    }

    fn caveats(&self, modules: &[Module]) -> Vec<String> {
        let usual = group_size(self.0).is_none_or(|size| [16, 32, 64, 128].contains(&size));
        let size = caveat(!usual, "AWQ's loaders take only groups of 16, 32, 64 or 128");
        size.into_iter().chain(gptqmodel_caveat(modules)).collect()
    }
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
        let codes = transpose_words(&along_inputs(&tensors[0].data, shape[0]), shape[0]).into();
        let zeros = Some(transpose(&unpack(&tensors[1].data), shape[0]));
        let scales = transpose(&floats(&tensors[2]), shape[0]);
        Ok(Quantized { zeros, ..Quantized::from_packed(shape, scheme, codes, scales) })
    }

    fn encode(&self, weight: &Quantized) -> Vec<Tensor> {
        let ([rows, cols], [_, groups]) = (weight.shape, weight.scheme.grid(weight.shape));
        let zeros = weight.zeros.as_ref().expect("`adapt` spells out the zero points");
        let mut codes = along_outputs(&transpose_words(&weight.codes, cols.div_ceil(8)), rows);
        codes.truncate(cols * rows / 2);
        vec![
            Tensor::new(Dtype::I32, &[cols, rows / 8], codes),
            Tensor::new(Dtype::I32, &[groups, rows / 8], pack(&transpose(zeros, groups))),
            Tensor::from_f32(
                weight.scheme.scale_type,
                &[groups, rows],
                &transpose(&weight.scales, groups),
            ),
        ]
    }
}

/// `qweight` as `[in/8, out]`, each word with eight inputs of one output.
fn along_inputs(qweight: &[u8], outputs: usize) -> Vec<u8> {
    let (words, width) = (qweight.as_chunks::<4>().0, outputs / 8);
    let mut turned = vec![[0; 4]; words.len().next_multiple_of(outputs)];
    turned.par_chunks_mut(outputs).zip(words.par_chunks(outputs)).for_each(|(turned, rows)| {
        for (col, turned) in turned.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let word =
                |row| rows.get(row * width + col).map_or(0, |&word| u32::from_le_bytes(word));
            for (output, word) in
                NIBBLE_ORDER.into_iter().zip(transpose_nibbles(std::array::from_fn(word)))
            {
                turned[output] = word.to_le_bytes();
            }
        }
    });
    turned.into_flattened()
}

/// The inverse of [`along_inputs`], with rows of zeros up to a multiple of eight.
fn along_outputs(turned: &[u8], outputs: usize) -> Vec<u8> {
    let (turned, width) = (turned.as_chunks::<4>().0, outputs / 8);
    let mut words = vec![[0; 4]; turned.len()];
    words.par_chunks_mut(outputs).zip(turned.par_chunks(outputs)).for_each(|(rows, turned)| {
        for (col, turned) in turned.as_chunks::<8>().0.iter().enumerate() {
            let square =
                transpose_nibbles(NIBBLE_ORDER.map(|output| u32::from_le_bytes(turned[output])));
            (0..8).for_each(|row| rows[row * width + col] = square[row].to_le_bytes());
        }
    });
    words.into_flattened()
}

/// Nibble `j` of word `i` becomes nibble `i` of word `j`.
#[inline(always)]
fn transpose_nibbles(mut words: [u32; 8]) -> [u32; 8] {
    for (step, mask) in [(1, 0x0f0f_0f0f), (2, 0x00ff_00ff), (4, 0x0000_ffff)] {
        for low in 0..8 {
            if low & step == 0 {
                let change = ((words[low] >> (4 * step)) ^ words[low | step]) & mask;
                words[low | step] ^= change;
                words[low] ^= change << (4 * step);
            }
        }
    }
    words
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
