//! Reads and writes a trace file, and what its metadata says.

use std::path::Path;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::Tensor;
use bloomery_checkpoint::internal::container::{Metadata, Spec, Store, Writer};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::assemble::{Batch, Sequence, padded};
use super::dump::{self, Kind};
use super::{Captured, IDS, PIXELS, Tensors, Trace};
use crate::{Result, output};

const FORMAT: u32 = 1;
const ACTIVATIONS: &str = "quantize.activations";
const CAPTURE: &str = "capture";
const INPUTS: &str = "inputs";
const LOGIT_ROWS: &str = "logit_rows";
const ORDER: &str = "order";
const PREFILL: &str = "prefill";
const PRODUCER: &str = "producer";

impl Trace {
    /// Opens a trace file. Other engines' dumps are opened by [`crate::Sides`].
    pub fn open(path: &Path) -> Result<Self> {
        let (store, metadata) = Store::open_safetensors(path)?;
        let stored: Vec<_> = store.names().map(String::from).collect();
        let mut trace = Self::new(path.display().to_string(), Tensors::File(store));
        // PyTorch's writers put "pt" under the same key.
        if let Some(version) = metadata.get("format").and_then(|v| v.parse::<u32>().ok())
            && version > FORMAT
        {
            let problem = format!("has trace format {version}, newer than {FORMAT}");
            return Err(trace.error(problem, "upgrade bloomery"));
        }
        let prefill = metadata.get(PREFILL).map(|text| {
            let one = text.parse().ok().filter(|&count: &usize| count > 0).map(|count| vec![count]);
            one.or_else(|| serde_json::from_str(text).ok()).ok_or_else(|| {
                trace
                    .error(format!("has `prefill` \"{text}\""), "give the first pass's token count")
            })
        });
        let batch = Batch {
            prefill: prefill.transpose()?.unwrap_or_default(),
            logit_rows: trace.read_json(
                &metadata,
                LOGIT_ROWS,
                "give a JSON list for each sequence",
            )?,
        };
        trace.producer = metadata.get(PRODUCER).cloned();
        trace.order = trace.read_json(&metadata, ORDER, "").unwrap_or_default();
        trace.inputs = trace.read_json(&metadata, INPUTS, "give a JSON object")?;
        trace.result = metadata.get("result").cloned();
        trace.origin.int8_activations = metadata.get(ACTIVATIONS).is_some_and(|how| how == "int8");
        if let Some(captured) =
            trace.read_json::<Option<Captured>>(&metadata, CAPTURE, "capture the run again")?
        {
            trace.dtype = captured.precision.as_ref().and_then(|name| name.parse().ok());
            trace.origin.notes.clone_from(&captured.notes);
            trace.origin.int8_activations = captured.int8_blocks;
            trace.origin.kind = Kind::Capture(captured);
        }
        trace.name_stages(&stored, dump::stage_of)?;
        trace.set_steps(batch)?;
        Ok(trace)
    }

    fn read_json<T: DeserializeOwned + Default>(
        &self,
        metadata: &Metadata,
        key: &str,
        hint: &'static str,
    ) -> Result<T> {
        let read = metadata.get(key).map(|text| serde_json::from_str(text)).transpose();
        let refuse = |cause| self.error(format!("has `{key}` that cannot be read: {cause}"), hint);
        Ok(read.map_err(refuse)?.unwrap_or_default())
    }

    /// Writes the trace, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        let ids = Tensor::from_i64(&self.ids.iter().map(|&id| id.into()).collect::<Vec<_>>());
        let pixels = self.image.as_ref().map(|image| {
            let shape = [image.tiles, 3, image.size, image.size];
            Tensor::from_f32(FloatType::F32, &shape, &image.pixels)
        });
        let names = [IDS].into_iter().chain(pixels.as_ref().map(|_| PIXELS)).chain(self.stages());
        let load = |name: &str| match (name, &pixels) {
            (IDS, _) => Ok(ids.clone()),
            (PIXELS, Some(pixels)) => Ok(pixels.clone()),
            _ => self.tensor(name),
        };
        let mut metadata = Metadata::from([(PREFILL.into(), self.prefill().to_string())]);
        metadata.extend(self.producer.clone().map(|producer| (PRODUCER.into(), producer)));
        metadata.extend(
            (!self.order.is_empty()).then(|| (ORDER.into(), json!(self.order).to_string())),
        );
        metadata.extend(self.origin.int8_activations.then(|| (ACTIVATIONS.into(), "int8".into())));
        write(path, &names.collect::<Vec<_>>(), load, metadata)
    }
}

impl Captured {
    /// Writes the trace of `sequences`, of which there is at least one. `inputs` names the tensors
    /// that are the model's other arguments.
    pub fn save(
        &self,
        path: &Path,
        sequences: Vec<Sequence>,
        producer: &str,
        inputs: &[String],
    ) -> Result<()> {
        let (tensors, Batch { prefill, logit_rows }) = padded(sequences);
        let names: Vec<_> = tensors.iter().map(|(name, _)| name.as_str()).collect();
        let inputs = inputs.iter().filter(|name| names.contains(&name.as_str()));
        let inputs: serde_json::Map<_, _> =
            inputs.map(|name| (name.clone(), json!(null))).collect();
        let prefill = match prefill[..] {
            [tokens @ (1..)] => json!(tokens),
            _ => json!(prefill),
        };
        let values = [
            (PREFILL, prefill),
            (LOGIT_ROWS, json!(logit_rows)),
            (ORDER, json!(names)),
            (INPUTS, json!(inputs)),
            (CAPTURE, json!(self)),
        ];
        let mut metadata =
            Metadata::from(values.map(|(key, value)| (key.into(), value.to_string())));
        metadata.insert(PRODUCER.into(), producer.into());
        let by_name: std::collections::HashMap<_, _> =
            tensors.iter().map(|(name, x)| (name.as_str(), x)).collect();
        write(path, &names, |name| Ok(by_name[name].clone()), metadata)
    }
}

fn write(
    path: &Path,
    names: &[&str],
    load: impl Fn(&str) -> Result<Tensor>,
    mut metadata: Metadata,
) -> Result<()> {
    let spec = |&name: &&str| load(name).map(|tensor| Spec::new(name, tensor.dtype, &tensor.shape));
    let specs = names.iter().map(spec).collect::<Result<_>>()?;
    metadata.insert("format".into(), FORMAT.to_string());
    output::replace(path, |new| {
        let mut writer = Writer::create(new, specs, &metadata)?;
        for name in names {
            writer.write(name, &load(name)?)?;
        }
        Ok(writer.finish()?)
    })
}
