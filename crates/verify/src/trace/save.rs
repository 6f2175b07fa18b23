//! Writes a trace file.

use std::path::Path;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::Tensor;
use bloomery_checkpoint::internal::container::{Metadata, Spec, Writer};
use bloomery_runtime::internal::Image;

use super::{ACTIVATIONS, FORMAT, IDS, ORDER, PIXELS, Trace};
use crate::Result;
use crate::output;

impl Trace {
    /// Writes the trace, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        let ids = Tensor::from_i64(&self.ids.iter().map(|&id| id.into()).collect::<Vec<_>>());
        let pixels = |image: &Image| {
            (
                PIXELS,
                Tensor::from_f32(
                    FloatType::F32,
                    &[image.tiles, 3, image.size, image.size],
                    &image.pixels,
                ),
            )
        };
        let inputs: Vec<_> =
            [(IDS, ids)].into_iter().chain(self.image.as_ref().map(pixels)).collect();
        let mut specs: Vec<_> = inputs
            .iter()
            .map(|(name, tensor)| Spec::new(*name, tensor.dtype, &tensor.shape))
            .collect();
        for stage in self.stages() {
            let tensor = self.tensor(stage)?;
            specs.push(Spec::new(stage, tensor.dtype, &tensor.shape));
        }
        let mut metadata = Metadata::from([("format".into(), FORMAT.to_string())]);
        metadata.insert("prefill".into(), self.prefill().to_string());
        metadata.extend(self.producer.clone().map(|producer| ("producer".into(), producer)));
        metadata.extend(
            (!self.order.is_empty())
                .then(|| (ORDER.into(), serde_json::json!(self.order).to_string())),
        );
        metadata.extend(self.origin.int8_activations.then(|| (ACTIVATIONS.into(), "int8".into())));

        output::replace(path, |new| {
            let mut writer = Writer::create(new, specs, &metadata)?;
            inputs.iter().try_for_each(|(name, tensor)| writer.write(name, tensor))?;
            for stage in self.stages() {
                writer.write(stage, &self.tensor(stage)?)?;
            }
            Ok(writer.finish()?)
        })
    }
}
