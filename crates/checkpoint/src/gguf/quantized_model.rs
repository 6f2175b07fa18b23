//! A model as llama-quantize would leave it, rounded as it is read.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::{Type, quantize};
use crate::model::Source;
use crate::{FloatType, Model, ModelExt, Module, Result, Role, Tensor, Tokenizer, Weight};

/// It keeps this many bytes of its weights, and rounds the others on every read.
const KEPT_BYTES: usize = 1 << 29;

/// `model` as it would be after a conversion to `via` and llama-quantize. `choose` gives the type
/// of each role that changes. Weights are rounded when they are read.
pub fn quantized_model(
    model: &Model,
    via: Option<FloatType>,
    choose: impl Fn(&Role) -> Option<Type>,
) -> Model {
    let chosen = |module: &Module| Some((module.role.name.clone(), choose(&module.role)?));
    let kinds: HashMap<_, _> = model.modules().iter().filter_map(chosen).collect();
    let requantized = |module: &Module| Module {
        encoding: kinds.get(&module.role.name).map_or(module.encoding, |kind| kind.encoding()),
        ..module.clone()
    };
    let modules: Vec<_> = model.modules().iter().map(requantized).collect();
    let source = Rounding { inner: model.source.clone(), via, kinds, kept: Mutex::default() };
    let mut quantized = model.with_settings(model.settings.clone());
    (quantized.contents.modules, quantized.contents.source) = (modules.into(), Arc::new(source));
    quantized
}

struct Rounding {
    inner: Arc<dyn Source>,
    via: Option<FloatType>,
    kinds: HashMap<String, Type>,
    /// The weights that are kept, and their bytes.
    kept: Mutex<(HashMap<String, Weight>, usize)>,
}

impl Source for Rounding {
    fn weight(&self, role: &str) -> Result<Weight> {
        let Some(&kind) = self.kinds.get(role) else { return self.inner.weight(role) };
        let kept = || self.kept.lock().expect("nothing panics while it is held");
        if let Some(weight) = kept().0.get(role) {
            return Ok(weight.clone());
        }
        let mut weight = self.inner.weight(role)?;
        for kind in self.via.map(Type::from).into_iter().chain([kind]) {
            weight = quantize(&weight, kind);
        }
        let ([rows, columns], (weights, bytes)) = (weight.shape(), &mut *kept());
        if *bytes + rows * kind.row_bytes(columns) <= KEPT_BYTES {
            *bytes += rows * kind.row_bytes(columns);
            weights.insert(role.into(), weight.clone());
        }
        Ok(weight)
    }

    fn bias(&self, role: &str) -> Result<Option<Weight>> {
        self.inner.bias(role)
    }

    fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>> {
        self.inner.activation_scales()
    }

    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        self.inner.tokenizer()
    }
}
