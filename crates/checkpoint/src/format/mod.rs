//! Quantization formats. A format reads and writes its config block, and picks for each module a
//! codec between stored tensors and [`Quantized`].

mod awq;
mod compressed_tensors;
mod compressed_tensors_config;

use std::fmt;
use std::str::FromStr;

use serde::Serialize;
use serde_json::Value;

use crate::config::Config;
use crate::container::{Spec, Store};
use crate::json::Object;
use crate::{
    Encoding, Error, FloatType, Ledger, Module, Quantized, Result, Role, Scheme, Tensor, Weight,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    Dense,
    Awq,
    CompressedTensors,
}

/// How an engine should quantize a module's activations, as compressed-tensors states it. It is
/// carried through conversions; the runtime keeps activations in floats.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activations {
    pub input: Option<Value>,
    pub output: Option<Value>,
}

impl Activations {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// One layout of a quantized matrix in tensors. Names are relative to the module.
pub(crate) trait Codec: Sync {
    /// The tensors that hold such a matrix: what a reader expects, and what a writer announces.
    fn specs(&self, scheme: Scheme, shape: [usize; 2]) -> Vec<Spec>;
    /// `tensors` are those of [`Self::specs`], in order and already checked against them.
    fn decode(
        &self,
        scheme: Scheme,
        shape: [usize; 2],
        tensors: Vec<Tensor>,
    ) -> Result<Quantized, String>;
    fn encode(&self, weight: &Quantized) -> Vec<Tensor>;
}

/// What a format says of one stored module.
#[derive(Default)]
pub(crate) struct Reading {
    /// `None` for a dense module.
    pub quantized: Option<(&'static dyn Codec, Scheme)>,
    pub activations: Activations,
    /// The config group that the module falls in.
    pub group: Option<String>,
}

/// A parsed quantization config.
pub(crate) trait Reader {
    /// `stored` carries the module's stored name and whole shape.
    fn read(&self, stored: &Role, store: &Store, ledger: &mut Ledger) -> Result<Reading>;
}

struct Unquantized;

impl Reader for Unquantized {
    fn read(&self, _: &Role, _: &Store, _: &mut Ledger) -> Result<Reading> {
        Ok(Reading::default())
    }
}

/// Dispatches on the config, as tensor names are shared between formats.
pub(crate) fn reader(
    block: Option<&Config>,
    ledger: &mut Ledger,
) -> Result<(Format, Box<dyn Reader>)> {
    let Some(block) = block else { return Ok((Format::Dense, Box::new(Unquantized))) };
    let found: (_, Box<dyn Reader>) = match block.required::<String>("quant_method")?.as_str() {
        "awq" => (Format::Awq, Box::new(awq::Settings::read(block)?)),
        "compressed-tensors" => {
            let groups = compressed_tensors_config::Groups::read(block, ledger)?;
            (Format::CompressedTensors, Box::new(groups))
        }
        _ => {
            return Err(
                block.unsupported("quant_method", "the methods are awq and compressed-tensors")
            );
        }
    };
    ledger.unknown_keys.extend(block.unread());
    Ok(found)
}

/// The float type of the stored tensor `name`. If it has none, the ledger's check will say so.
pub(crate) fn float_type_of(store: &Store, name: &str) -> FloatType {
    store.spec(name).and_then(|spec| FloatType::of(spec.dtype)).unwrap_or(FloatType::F32)
}

impl Format {
    /// The scheme in which this format would store a quantized `role`, or why it cannot. The
    /// codes stay as they are; the scale type may change.
    pub fn adapt(self, role: &Role, scheme: Scheme) -> Result<Scheme, String> {
        match self {
            Self::Dense => Err("a dense checkpoint holds no codes".into()),
            Self::Awq => awq::adapt(role, scheme),
            Self::CompressedTensors => Ok(scheme),
        }
    }

    fn codec(self, module: &Module, scheme: Scheme) -> &'static dyn Codec {
        match self {
            Self::Dense => unreachable!("`adapt` admits no codes to a dense checkpoint"),
            Self::Awq => &awq::Gemm,
            Self::CompressedTensors => {
                compressed_tensors::Layout::choose(scheme, &module.activations).codec()
            }
        }
    }

    /// The tensors that hold the weight of `module` in this format.
    pub fn specs(self, module: &Module) -> Vec<Spec> {
        let Role { name, shape, .. } = &module.role;
        match module.encoding {
            Encoding::Dense(dtype) => {
                vec![Spec::new(module.role.weight_key(), dtype.dtype(), &module.role.stored_shape)]
            }
            Encoding::Quantized(scheme) => {
                let specs = self.codec(module, scheme).specs(scheme, *shape).into_iter();
                specs.map(|spec| Spec { name: format!("{name}.{}", spec.name), ..spec }).collect()
            }
        }
    }

    /// The tensors of [`Self::specs`], in order.
    pub fn encode(self, module: &Module, weight: &Weight) -> Vec<Tensor> {
        match weight {
            Weight::Dense(dense) => {
                vec![Tensor::new(
                    dense.dtype.dtype(),
                    &module.role.stored_shape,
                    dense.data.clone(),
                )]
            }
            Weight::Quantized(quantized) => self.codec(module, quantized.scheme).encode(quantized),
        }
    }

    /// The `quantization_config` that describes `modules`.
    pub fn config(
        self,
        modules: &[Module],
        kv_cache: Option<&Value>,
    ) -> Result<Option<Object>, Error> {
        Ok(match self {
            Self::Dense => None,
            Self::Awq => Some(awq::config(modules)?),
            Self::CompressedTensors => Some(compressed_tensors_config::write(modules, kv_cache)),
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Dense => "dense",
            Self::Awq => "awq",
            Self::CompressedTensors => "compressed-tensors",
        })
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let all = [Self::Dense, Self::Awq, Self::CompressedTensors];
        let found = all.into_iter().find(|format| format.to_string() == name);
        found.ok_or("expected dense, awq or compressed-tensors")
    }
}

/// The values of a tensor that a spec has shown to be of a float type.
fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_f32().expect("checked against its spec")
}

fn object(value: Value) -> Object {
    let Value::Object(object) = value else { unreachable!("called on object literals") };
    object
}

#[cfg(test)]
mod tests {
    use super::compressed_tensors::Layout;
    use super::*;
    use crate::weight::tests::random;
    use crate::{Code, Granularity};

    fn check_round_trip(codec: &dyn Codec, weight: &Quantized) {
        let tensors = codec.encode(weight);
        let written: Vec<_> = tensors.iter().map(|t| (t.dtype, t.shape.clone())).collect();
        let announced =
            codec.specs(weight.scheme, weight.shape).into_iter().map(|s| (s.dtype, s.shape));
        assert_eq!(written, announced.collect::<Vec<_>>());
        assert_eq!(&codec.decode(weight.scheme, weight.shape, tensors).unwrap(), weight);
    }

    #[test]
    fn every_compressed_tensors_layout_round_trips() {
        use Granularity::*;
        let rng = &mut fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let layout = [Layout::Packed, Layout::Int, Layout::Float][rng.usize(..3)];
            let granularity = [Tensor, Channel, Group(5), Block(4, 8)][rng.usize(..4)];
            let scheme = Scheme {
                code: if layout == Layout::Float { Code::Fp8 } else { Code::Int(rng.u8(2..=8)) },
                scale_type: [FloatType::F32, FloatType::F16, FloatType::Bf16][rng.usize(..3)],
                zero_point: layout != Layout::Float && rng.bool(),
                group_index: granularity == Group(5) && rng.bool(),
                ..Scheme::new(Code::Fp8, granularity, FloatType::F32)
            };
            let shape = [rng.usize(1..20), rng.usize(1..40)];
            check_round_trip(layout.codec(), &random(rng, shape, scheme));
        }
    }

    #[test]
    fn awq_round_trips() {
        let rng = &mut fastrand::Rng::with_seed(4);
        for _ in 0..50 {
            let size = rng.usize(1..9);
            let scheme = Scheme {
                zero_point: true,
                ..Scheme::new(Code::Int(4), Granularity::Group(size), FloatType::F16)
            };
            let shape = [8 * rng.usize(1..12), size * rng.usize(1..12)];
            check_round_trip(&awq::Gemm, &random(rng, shape, scheme));
        }
    }
}
