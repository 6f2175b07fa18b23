//! A trace: token ids, and the tensors that an engine produced for them. See docs/trace.md.

use std::collections::BTreeMap;
use std::path::Path;

use bloomery_checkpoint::container::{Metadata, Spec, Store, Writer};
use bloomery_checkpoint::family::canonical_name;
use bloomery_checkpoint::{self as checkpoint, FloatType, Tensor, Vision};
use bloomery_runtime::{Image, Matrix, Pass, Recording};

use crate::report::Report;
use crate::{Error, Result, output};

const FORMAT: u32 = 1;
const IDS: &str = "input_ids";
const PIXELS: &str = "pixel_values";

enum Tensors {
    File(Store),
    Memory(BTreeMap<String, Tensor>),
}

pub struct Trace {
    /// What to call it in messages.
    pub(crate) name: String,
    /// Empty if the file has none, until the caller supplies them.
    pub(crate) ids: Vec<u32>,
    prefill: Option<usize>,
    pub(crate) image: Option<Image>,
    pub(crate) producer: Option<String>,
    /// Set where it need not be read off the values.
    pub(crate) dtype: Option<FloatType>,
    /// Stage names to the names that the tensors are stored under.
    names: BTreeMap<String, String>,
    tensors: Tensors,
}

impl Trace {
    pub fn open(path: &Path) -> Result<Self> {
        let (store, metadata) = Store::open_safetensors(path)?;
        let name = path.display().to_string();
        let refuse = |problem: String, hint| Error::Trace { trace: name.clone(), problem, hint };
        // PyTorch's writers put "pt" under the same key.
        if let Some(version) = metadata.get("format").and_then(|v| v.parse::<u32>().ok())
            && version > FORMAT
        {
            return Err(refuse(
                format!("has trace format {version}, newer than {FORMAT}"),
                "upgrade bloomery",
            ));
        }
        let ids = match store.spec(IDS) {
            Some(spec) => {
                let one_sequence = spec.shape.iter().rev().skip(1).all(|&n| n == 1);
                let ids = store.load(IDS)?.to_i64().filter(|ids| one_sequence && !ids.is_empty());
                ids.and_then(|ids| ids.into_iter().map(|id| u32::try_from(id).ok()).collect())
                    .ok_or_else(|| {
                        let problem = format!(
                            "has `{IDS}` ({} {:?}) that are not token ids",
                            spec.dtype, spec.shape
                        );
                        refuse(problem, "save one sequence of ids, none negative, as I64 [T]")
                    })?
            }
            None if store
                .names()
                .any(|name| name.ends_with(".weight") || name.ends_with(".qweight")) =>
            {
                return Err(refuse(
                    "holds weights, not a trace".into(),
                    "to use it as a model, pass its folder",
                ));
            }
            None => Vec::new(),
        };
        let prefill = metadata.get("prefill").map(|text| {
            let count = text.parse().ok().filter(|&count: &usize| count > 0);
            count.ok_or_else(|| {
                refuse(format!("has `prefill` \"{text}\""), "give the first pass's token count")
            })
        });
        let prefill = prefill.transpose()?;

        let read_image = |pixels: Tensor| match (pixels.to_f32(), &pixels.shape[..]) {
            (Some(pixels), &[tiles @ (1..), 3, size @ (1..), width]) if width == size => {
                Ok(Image { tiles, size, pixels })
            }
            _ => Err(refuse(
                format!("has `{PIXELS}` of shape {:?}", pixels.shape),
                "save them as floats [tiles, 3, size, size]",
            )),
        };
        let image = store.spec(PIXELS).map(|_| read_image(store.load(PIXELS)?)).transpose()?;

        let mut names = BTreeMap::new();
        for stored in store.names().filter(|&stored| ![IDS, PIXELS].contains(&stored)) {
            // A wrapper's output and its inner module's share a name; both stay listed.
            let stage = canonical_name(stored);
            let taken =
                names.contains_key(&stage) || (stage != stored && store.spec(&stage).is_some());
            names.insert(if taken { stored.to_owned() } else { stage }, stored.to_owned());
        }
        let producer = metadata.get("producer").cloned();
        Ok(Self {
            name,
            ids,
            prefill,
            image,
            producer,
            dtype: None,
            names,
            tensors: Tensors::File(store),
        })
    }

    /// Writes the trace, whole or not at all. It replaces only another trace, or an empty file.
    pub fn save(&self, path: &Path) -> Result<()> {
        let is_trace = || Self::open(path).is_ok_and(|old| !old.ids.is_empty());
        if path.metadata().is_ok_and(|old| !old.is_file() || (old.len() > 0 && !is_trace())) {
            return Err(checkpoint::Error::file(
                path,
                "exists and is not a trace",
                "choose another path, or remove it",
            )
            .into());
        }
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

        output::replace(path, |partial| {
            let mut writer = Writer::create(partial.path(), specs, &metadata)?;
            inputs.iter().try_for_each(|(name, tensor)| writer.write(name, tensor))?;
            for stage in self.stages() {
                writer.write(stage, &self.tensor(stage)?)?;
            }
            writer.finish()?;
            Ok(())
        })
    }

    /// Gives the trace its token ids. Where it has its own, they must be the same.
    pub fn set_ids(&mut self, ids: &[u32]) -> Result<()> {
        if !self.ids.is_empty() && self.ids != ids {
            let problem = "was made from other tokens than those given".into();
            return Err(
                self.error(problem, "leave out `--prompt` and `--ids`: the trace has its own")
            );
        }
        self.ids = ids.to_vec();
        Ok(())
    }

    /// The tokens of the first pass. The rest were decoded one at a time.
    pub(crate) fn prefill(&self) -> usize {
        self.prefill.unwrap_or(usize::MAX).min(self.ids.len())
    }

    /// The input that the trace was made from.
    pub(crate) fn pass(&self) -> Pass<'_> {
        Pass { ids: &self.ids, start: 0, prefill: self.prefill(), image: self.image.as_ref() }
    }

    /// The names of the tensors, in role spelling.
    pub(crate) fn stages(&self) -> impl Iterator<Item = &str> {
        self.names.keys().map(String::as_str)
    }

    pub(crate) fn has(&self, stage: &str) -> bool {
        self.names.contains_key(stage)
    }

    pub(crate) fn tensor(&self, stage: &str) -> Result<Tensor> {
        match &self.tensors {
            Tensors::File(store) => Ok(store.load(&self.names[stage])?),
            Tensors::Memory(tensors) => Ok(tensors[stage].clone()),
        }
    }

    /// One stage as `[tokens, width]`. With as many heads as tokens, a per-head tensor can be read
    /// in two ways, and both are returned.
    pub(crate) fn readings(&self, stage: &str) -> Result<Vec<Matrix>> {
        let (tensor, tokens) = (self.tensor(stage)?, self.ids.len());
        let misfit = |what: &str| {
            let problem = format!(
                "has `{}` as {} {:?}, {what}",
                self.names[stage], tensor.dtype, tensor.shape
            );
            self.error(
                problem,
                "a stage is a float tensor [tokens, width] of one sequence; see docs/trace.md",
            )
        };
        let values = tensor
            .to_f32()
            .filter(|v| !v.is_empty())
            .ok_or_else(|| misfit("which holds no floats"))?;
        if Vision::owns(stage) {
            // A convolution gives [tiles, width, y, x]; every other stage ends in its width.
            let [_, width, y, x] = tensor.shape[..] else {
                return Ok(vec![Matrix::new(tensor.shape.last().copied().unwrap_or(1), values)]);
            };
            let by_patch = |tile: &[f32]| {
                (0..tile.len()).map(|at| tile[at % width * y * x + at / width]).collect::<Vec<_>>()
            };
            return Ok(vec![Matrix::new(
                width,
                values.chunks(width * y * x).flat_map(by_patch).collect(),
            )]);
        }
        let width = values.len() / tokens;
        let axes = match &tensor.shape[..] {
            _ if tokens == 1 => return Ok(vec![Matrix::new(width, values)]),
            [1, axes @ ..] if axes.len() > 1 => axes,
            axes => axes,
        };
        let mut readings = Vec::new();
        if let [heads, second, head_dim] = *axes
            && second == tokens
        {
            let head = |token, head| &values[(head * tokens + token) * head_dim..][..head_dim];
            let rows = (0..tokens).flat_map(|token| (0..heads).map(move |h| (token, h)));
            readings.push(Matrix::new(
                width,
                rows.flat_map(|(token, h)| head(token, h)).copied().collect(),
            ));
        }
        if axes.len() > 1 && axes[0] == tokens {
            readings.push(Matrix::new(width, values));
        }
        if readings.is_empty() {
            return Err(misfit(&format!("but {tokens} token ids")));
        }
        Ok(readings)
    }

    /// Adds to `report` what reading the trace showed.
    pub(crate) fn annotate(&self, _report: &mut Report) {}

    pub(crate) fn error(&self, problem: String, hint: &'static str) -> Error {
        Error::Trace { trace: self.name.clone(), problem, hint }
    }
}

impl From<Recording> for Trace {
    fn from(recording: Recording) -> Self {
        let Recording { ids, prefill, dtype, image, options, stages } = recording;
        let names = stages.iter().map(|(name, _)| (name.clone(), name.clone())).collect();
        let store = |(name, x): (String, Matrix)| {
            (name, Tensor::from_f32(dtype, &[x.tokens(), x.width()], x.values()))
        };
        let version = env!("CARGO_PKG_VERSION");
        Self {
            name: "the recorded run".into(),
            ids,
            prefill: Some(prefill),
            image,
            producer: Some(format!(
                "bloomery {version} on {} in {dtype}, {}",
                options.device, options.decisions
            )),
            dtype: Some(dtype),
            names,
            tensors: Tensors::Memory(stages.into_iter().map(store).collect()),
        }
    }
}
