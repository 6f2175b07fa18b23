//! A trace of bloomery's own run. A large one waits on disk.

use std::collections::BTreeMap;

use bloomery_checkpoint::container::Scratch;
use bloomery_checkpoint::{FloatType, Model, Tensor};
use bloomery_runtime::{Graph, Matrix, Options, Pass, Recording, Session};

use super::{Tensors, Trace};
use crate::Result;

const MOST_IN_MEMORY: usize = 64 << 20;

impl Trace {
    /// Runs `model` on `sequence`, and records every stage.
    pub fn record(model: &Model, options: &Options, sequence: Pass) -> Result<Self> {
        let (dtype, tiles) =
            (options.dtype_for(model), sequence.image.map_or(0, |image| image.tiles));
        let stages = Graph::new(&model.settings, sequence.image.is_some()).stages;
        let sizes = stages.iter().map(|stage| {
            stage.width * stage.per_tile.map_or(sequence.ids.len(), |rows| rows * tiles)
        });
        let bytes = sizes.sum::<usize>() * dtype.bytes();
        if bytes <= MOST_IN_MEMORY {
            return Ok(Session::record(model, options, sequence)?.into());
        }
        let mut scratch = Scratch::new(bytes as u64)?;
        let recording = Session::stream(model, options, sequence, &mut |name, x| {
            Ok(scratch.push(name, &tensor(dtype, &x))?)
        })?;
        let names = scratch.store.names().map(|name| (name.into(), name.into())).collect();
        Ok(Self { names, tensors: Tensors::File(scratch.store), ..recording.into() })
    }
}

fn tensor(dtype: FloatType, x: &Matrix) -> Tensor {
    Tensor::from_f32(dtype, &[x.tokens(), x.width()], x.values())
}

impl From<Recording> for Trace {
    fn from(recording: Recording) -> Self {
        let Recording { ids, prefill, dtype, image, options, stages } = recording;
        let tensors: BTreeMap<_, _> =
            stages.into_iter().map(|(name, x)| (name, tensor(dtype, &x))).collect();
        let (version, Options { device, decisions, .. }) = (env!("CARGO_PKG_VERSION"), options);
        Self {
            ids,
            prefill: Some(prefill),
            image,
            producer: Some(format!("bloomery {version} on {device} in {dtype}, {decisions}")),
            dtype: Some(dtype),
            names: tensors.keys().map(|name| (name.clone(), name.clone())).collect(),
            ..Self::new("the recorded run".into(), Tensors::Memory(tensors))
        }
    }
}
