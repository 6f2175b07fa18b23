//! Makes one trace of what a command's processes recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bloomery_checkpoint::internal::{Role, Tensor, file};
use bytesize::ByteSize;

use super::Hooks;
use super::records::Records;
use crate::phrase::counted;
use crate::schema::{Report, Verdict};
use crate::trace::assemble::{self, Request, Sequence};
use crate::trace::{Captured, Loaded};
use crate::{Error, Result};

const REACHES: &str = "a capture reaches ggml as a shared library, and PyTorch, MLX, onnxruntime and \
    OpenVINO in a Python that heeds PYTHONPATH. It reaches no static build, and no other container or machine";

/// One request of a captured command.
pub struct Capture {
    sequences: Vec<Sequence>,
    producer: String,
    inputs: Vec<String>,
    about: Captured,
    /// Whether looking changed how the engine runs.
    pub has_switched_off: bool,
    /// Whether the command is a server, which must not be started again.
    pub listens: bool,
}

impl Hooks {
    /// Reads what the command has recorded, once it has ended.
    pub fn collect(&self) -> Result<Capture> {
        let names =
            file::list(self.folder())?.into_iter().filter(|name| name.ends_with(".records"));
        let mut files: Vec<_> = names.map(|name| self.folder().join(name)).collect();
        files.sort_by_cached_key(|file| file.metadata().and_then(|found| found.modified()).ok());
        let mut processes =
            files.iter().map(|file| Records::read(file)).collect::<Result<Vec<_>>>()?;
        let of_all = |key| -> BTreeSet<String> {
            processes.iter().flat_map(|own| own.facts(key)).map(String::from).collect()
        };
        let (mut switched_off, mut notes) =
            (of_all("switched_off"), Vec::from_iter(of_all("note")));
        let [listens, is_full] = ["listens", "full"].map(|key| !of_all(key).is_empty());

        processes.retain(|own| !own.passes.is_empty());
        let by_rank: BTreeMap<_, _> =
            processes.iter().filter_map(|own| Some((own.rank?, own))).collect();
        let ranks = if by_rank.is_empty() {
            Vec::from_iter(processes.last())
        } else {
            by_rank.into_values().collect()
        };
        let passes: Vec<_> = ranks.iter().map(|own| own.passes.clone()).collect();
        let Request { sequences, stray, is_real, notes: more, .. } =
            assemble::last_request(&passes);
        let limit = ByteSize(self.settings.max_bytes);
        if sequences.iter().all(|own| own.tensors.is_empty())
            || (!is_real && (is_full || stray.is_some()))
        {
            let (why, hint) = match (stray, notes.first()) {
                _ if is_full => (
                    format!("the first pass is larger than {limit}"),
                    "use a shorter prompt, `--layers`, `--light` or a larger `--max-size`",
                ),
                (Some(position), _) => (
                    format!(
                        "the request starts at position {position}, and the tokens before it were not seen"
                    ),
                    "switch the engine's prompt cache off, and send one request of text alone",
                ),
                (_, Some(note)) => (note.clone(), REACHES),
                _ if listens => {
                    ("the server ran no model".into(), "send it one request, and then stop it")
                }
                _ => ("the command ran no model that bloomery could see".into(), REACHES),
            };
            return Err(Error::Incomparable {
                problem: format!("nothing was captured: {why}"),
                hint,
            });
        }

        let mut about = describe(ranks[0]);
        if about.is_ggml && !self.settings.light {
            switched_off
                .insert("ggml's fusions and CUDA graphs, as it stops after each node".into());
        }
        notes.extend(switched_off.iter().map(|what| format!("the capture switched off {what}")));
        notes.extend(more);
        about.left_out = match stray {
            _ if is_full => Some(format!("the passes after the capture's limit of {limit}")),
            Some(position) => Some(format!(
                "a later pass at position {position}, as what it continues is not known: an earlier request's cache, or the engine's positions are wrong"
            )),
            None => None,
        };
        notes.extend(
            (!is_real).then(|| {
                "the request has only one or two different tokens, as a warm-up has".into()
            }),
        );
        about.notes = notes;
        let producer = ranks[0].facts("producer").last().unwrap_or("ggml");
        let producer = if ranks.len() > 1 {
            format!("{producer} on {} ranks", ranks.len())
        } else {
            producer.into()
        };
        let (inputs, has_switched_off) = (ranks[0].inputs.clone(), !switched_off.is_empty());
        Ok(Capture { sequences, producer, inputs, about, has_switched_off, listens })
    }
}

fn describe(records: &Records) -> Captured {
    let types: BTreeSet<_> = records.facts("ggml_weights").collect();
    let assumed: BTreeSet<_> = records.facts("assume").map(String::from).collect();
    let (mut of_weights, assume): (Vec<_>, _) =
        assumed.into_iter().partition(|own| own.starts_with("weights="));
    let codes = BTreeSet::from_iter(types.iter().filter_map(|name| codes_of(name)));
    of_weights.extend(
        codes
            .first()
            .into_iter()
            .flat_map(|codes| [format!("weights={codes}"), "activations=int8".into()]),
    );
    of_weights.extend((!records.caches.is_empty()).then(|| "cache=int8".into()));
    // Before a product with float weights, ggml rounds the input to their type.
    let in_ggml = if types.contains("bf16") { "bf16" } else { "f16" };
    Captured {
        is_ggml: !types.is_empty(),
        precision: records
            .facts("precision")
            .next()
            .or(types.first().map(|_| in_ggml))
            .map(String::from),
        int8_blocks: records.facts("int8_blocks").next().is_some(),
        assume,
        assume_without_weights: of_weights,
        checkpoint: records
            .facts("checkpoint")
            .next()
            .and_then(|path| Loaded::at(PathBuf::from(path))),
        caches: records.caches.clone(),
        notes: Vec::new(),
        left_out: None,
    }
}

/// What `--assume weights=` calls the codes of a ggml type, such as `q4_K`, if it has any.
fn codes_of(name: &str) -> Option<String> {
    let bits = name.split_once('q').and_then(|(_, rest)| rest.chars().next()?.to_digit(10));
    bits.map(|bits| format!("int{}", bits.max(2)))
        .or_else(|| name.ends_with("fp4").then(|| "fp4".into()))
}

impl Capture {
    pub fn save(&self, path: &Path) -> Result<()> {
        self.about.save(path, self.sequences.clone(), &self.producer, &self.inputs)
    }

    pub fn notes(&self) -> Vec<String> {
        let left_out = self.about.left_out.iter().map(|what| format!("left out: {what}"));
        self.about.notes.iter().cloned().chain(left_out).collect()
    }

    pub fn add_note(&mut self, note: String) {
        self.about.notes.push(note);
    }

    /// The numbers of its sequences, tokens and tensors.
    pub fn size(&self) -> [usize; 3] {
        let tokens = self.sequences.iter().map(|own| own.ids.len()).sum();
        [self.sequences.len(), tokens, self.sequences[0].tensors.len()]
    }

    /// Such as "12 tokens, of which 4 were decoded".
    pub fn summary(&self) -> String {
        let [sequences, tokens, tensors] = self.size();
        let decoded: usize = self.sequences.iter().map(|own| own.ids.len() - own.prefill).sum();
        let batch =
            if sequences > 1 { format!(" in {sequences} sequences") } else { String::new() };
        format!(
            "{} from {}, for {}{batch} ({decoded} decoded)",
            counted(tensors, "tensor"),
            self.producer,
            counted(tokens, "token")
        )
    }

    /// How the output of a `light` run of the same command compares, and whether it is the very same.
    pub fn compare(&self, light: &Self) -> (String, bool) {
        let logits = |own: &Sequence| -> Option<Tensor> {
            own.tensors
                .iter()
                .find(|(name, _)| name == Role::HEAD)
                .map(|(_, logits)| logits.clone())
        };
        let pairs = || self.sequences.iter().zip(&light.sequences);
        let first_difference =
            pairs().find_map(|(a, b)| a.ids.iter().zip(&b.ids).position(|(a, b)| a != b));
        let is_same = self.sequences.len() == light.sequences.len()
            && pairs()
                .all(|(a, b)| a.ids == b.ids && logits(a).is_some() && logits(a) == logits(b));
        let outcome = match first_difference {
            Some(token) => format!(
                "differs: it has other tokens from token {token} on, as it also would if it samples at random"
            ),
            None if is_same => "is the same, to the last bit of its logits".into(),
            None => "has the same tokens, and its logits differ or were not seen".into(),
        };
        (
            format!("in a second run with nothing switched off, the engine's output {outcome}"),
            is_same,
        )
    }

    /// The report on the command, given the `report` on this capture, which agrees. `diff` judges the
    /// capture of a `light` run, if that differs.
    pub fn settle<E>(
        &self,
        mut report: Report,
        light: &Self,
        diff: impl FnOnce() -> Result<Report, E>,
    ) -> Result<Report, E> {
        let (note, is_same) = self.compare(light);
        if let Some(other) =
            (!is_same).then(diff).transpose()?.filter(|other| other.verdict != Verdict::Agree)
        {
            let earlier = std::mem::replace(&mut report, other);
            report
                .notes
                .extend(earlier.notes.into_iter().filter(|note| self.notes().contains(note)));
            report.notes.push("the full capture agrees, so looking hides this fault: suspect what it switched off".into());
        }
        report.notes.push(note);
        Ok(report)
    }
}
