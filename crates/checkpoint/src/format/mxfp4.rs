//! `quant_method: mxfp4`: gpt-oss's experts in MXFP4, and every other module in floats.
//!
//! ```text
//! experts.gate_up_proj_blocks  U8 [experts, 2·inner, hidden/32, 16]  rows of gate and up take turns
//! experts.gate_up_proj_scales  U8 [experts, 2·inner, hidden/32]
//! experts.down_proj_blocks     U8 [experts, hidden, inner/32, 16]
//! experts.down_proj_scales     U8 [experts, hidden, inner/32]
//! ```
//!
//! One projection's rows of these are the `weight_packed` and `weight_scale` of floats.rs. The store
//! gives them as views under those names.

use serde_json::{Value, json};

use super::compressed_tensors::FP4;
use super::output::{Writer, float_linears};
use super::skip_list::SkipList;
use super::{Codec, Fit, Reader, Reading, Site, object};
use crate::config::Config;
use crate::json::Object;
use crate::{Code, Error, FloatType, Granularity, Ledger, Module, Result, Role, Scaling, Scheme};

/// The weights that share a scale, and the bytes of their codes.
pub const GROUP: usize = 32;
pub const BLOCK_BYTES: usize = GROUP / 2;

fn scheme() -> Scheme {
    let plain = Scheme::new(Code::Fp4, Granularity::Group(GROUP), FloatType::F32);
    Scheme { scaling: Scaling::PowerOfTwo, ..plain }
}

/// The codec and the scheme of every quantized matrix.
pub(crate) fn codes() -> (&'static dyn Codec, Scheme) {
    (&FP4, scheme())
}

pub(super) struct Settings(SkipList);

impl Settings {
    pub fn read(block: &Config) -> Result<Self> {
        block.pass_over(&["dequantize"]);
        SkipList::read(block, "modules_to_not_convert").map(Self)
    }
}

impl Reader for Settings {
    fn read(&self, site: &Site, ledger: &mut Ledger) -> Result<Reading> {
        let is_expert = site.role.place.expert.is_some();
        if !(is_expert && self.0.check(site, &["weight_packed", "weight_scale"], ledger)) {
            return Ok(Reading::default());
        }
        if !site.role.shape[1].is_multiple_of(GROUP) {
            let problem = format!("is in MXFP4 blocks, but its inputs are no multiple of {GROUP}");
            return Err(Error::tensor(&site.role.name, problem));
        }
        Ok(Reading { quantized: Some(codes()), ..Reading::default() })
    }
}

pub(super) struct Blocks;

impl Writer for Blocks {
    fn fit(&self, role: &Role, own: Scheme) -> Fit {
        match own {
            _ if role.place.expert.is_none() || !role.shape[1].is_multiple_of(GROUP) => Fit::Floats,
            Scheme {
                code: Code::Fp4, scaling: Scaling::PowerOfTwo, group_index: false, ..
            } if own.nests(&scheme(), role.shape) => Fit::Codes(scheme()),
            _ => Fit::Requantize(scheme(), "it holds only MXFP4 codes"),
        }
    }

    fn codec(&self, _: &Module, _: Scheme) -> &'static dyn Codec {
        &FP4
    }

    fn config(&self, modules: &[Module], _: Option<&Value>) -> Object {
        object(json!({"quant_method": "mxfp4", "modules_to_not_convert": float_linears(modules)}))
    }
}
