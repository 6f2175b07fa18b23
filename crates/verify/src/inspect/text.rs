//! An inspection as text.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use bloomery_checkpoint::internal::family::known_names::InLayer;
use bloomery_checkpoint::internal::{one_line, some_of};

use super::report::{Inspection, ModelSummary, Problem, Stage, TensorUsage, TraceSummary};

/// With more stages than this, one row stands for the same stage in all layers.
const LISTED_STAGES: usize = 64;

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: ", if self.passed() { "OK" } else { "BROKEN" })?;
        let [findings, warnings] = [self.findings.len(), self.warnings.len()];
        writeln!(f, "{}, {}", count(findings, "finding"), count(warnings, "warning"))?;
        let label = if self.trace.is_some() { "trace" } else { "model" };
        writeln!(f, "  {label:10} {}", one_line(&self.name))?;
        self.model.iter().try_for_each(|model| model.fmt(f))?;
        let tied = self.model.as_ref().is_some_and(|model| model.tied == Some(true));
        self.ledger.iter().try_for_each(|ledger| ledger.headline(f, tied))?;
        if let Some(files) = self.unchanged_files {
            writeln!(
                f,
                "  hashes     {} unchanged since bloomery.json was written",
                count(files, "file")
            )?;
        }
        self.tokenizer
            .iter()
            .try_for_each(|it| writeln!(f, "  tokenizer  {}", one_line(&it.in_words)))?;
        self.trace.iter().try_for_each(|trace| trace.fmt(f))?;

        for (index, finding) in self.findings.iter().enumerate() {
            write!(f, "\n{}. {finding}", index + 1)?;
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))?;
        self.groups(f)?;
        self.stages(f)?;
        self.ledger.iter().try_for_each(|ledger| ledger.entries(f))?;
        if let Some(trace) = &self.trace {
            list(f, "Tensors that match no known stage", &trace.unknown_tensors)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\nnote: {}", one_line(note)))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{} ({})\n   {}", self.at.escape_debug(), self.id, one_line(&self.detail))?;
        if !self.also.is_empty() {
            writeln!(f, "   also in {}", some_of(&self.also, 2))?;
        }
        self.fix.iter().try_for_each(|fix| writeln!(f, "   fix: {}", one_line(fix)))
    }
}

impl fmt::Display for ModelSummary {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { family, format, hidden_size, heads, kv_heads, vocab_size, .. } = self;
        let kv_heads = kv_heads.map(|heads| format!(" ({heads} KV)")).unwrap_or_default();
        let sizes = [
            (!self.built_in).then(|| "not built in".into()),
            self.layers.map(|layers| count(layers, "layer")),
            hidden_size.map(|size| format!("hidden {size}")),
            heads.map(|heads| format!("{heads} heads{kv_heads}")),
            self.experts.map(|experts| format!("{experts} experts")),
            vocab_size.map(|size| format!("vocabulary {size}")),
            (self.tied == Some(true)).then(|| "tied head".into()),
        ];
        let sizes: Vec<String> = sizes.into_iter().flatten().collect();
        writeln!(f, "  family     {}: {}", one_line(family), sizes.join(", "))?;
        writeln!(
            f,
            "  format     {format}: {} weights in {}, {:.2} bits per weight",
            scaled(self.weights, ""),
            scaled(self.bytes, "B"),
            8.0 * self.bytes as f64 / self.weights as f64
        )
    }
}

impl fmt::Display for TraceSummary {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if let Some(producer) = &self.producer {
            writeln!(f, "  producer   {}", producer.escape_debug())?;
        }
        let Self { tokens, prefill, precision, .. } = self;
        writeln!(
            f,
            "  tokens     {tokens}: {prefill} in the prefill, {} decoded",
            tokens - prefill
        )?;
        writeln!(f, "  precision  {precision}")
    }
}

impl TensorUsage {
    fn headline(&self, f: &mut Formatter, tied: bool) -> fmt::Result {
        let Some(used) = self.used else {
            return writeln!(f, "  tensors    do not match the config");
        };
        if self.roles.is_none() {
            return writeln!(f, "  tensors    all {} are accounted for", used + self.ignored.len());
        }
        let usage = match self.ignored.len() {
            0 => format!("all {used} tensors are used"),
            ignored => format!("{used} tensors are used and {ignored} ignored"),
        };
        let tied = if tied { " (the head is tied)" } else { "" };
        writeln!(f, "  tensors    {usage}, and no weight is missing{tied}")
    }

    fn entries(&self, f: &mut Formatter) -> fmt::Result {
        list(f, "Unexpected tensors (stored, but not used by the model)", &self.unmatched)?;
        list(f, "Missing weights (needed, but not stored)", &self.empty)?;
        let mut by_rule = BTreeMap::<_, Vec<_>>::new();
        for (name, rule) in &self.ignored {
            by_rule.entry(rule).or_default().push(name.escape_debug().to_string());
        }
        for (rule, names) in by_rule {
            writeln!(f, "\nIgnored, as {rule}:\n  {}", some_of(&names, 2))?;
        }
        list(f, "Config keys that bloomery does not know", &self.unknown_keys)
    }
}

impl Inspection {
    fn groups(&self, f: &mut Formatter) -> fmt::Result {
        let rows = self.groups.iter().map(|group| {
            let name =
                group.config_group.as_ref().map(|name| format!(" ({})", name.escape_debug()));
            let inputs = group.activations.as_ref().map(|kind| format!(", {kind} inputs"));
            [
                group.part.to_owned() + &name.unwrap_or_default(),
                group.encoding.clone() + &inputs.unwrap_or_default(),
                group.modules.to_string(),
                scaled(group.weights, ""),
                format!("{:.2}", group.bits_per_weight),
                scaled(group.bytes, "B"),
            ]
        });
        table(
            f,
            ["group", "format", "modules", "weights", "bits/weight", "size"],
            2,
            rows.collect(),
        )
    }

    fn stages(&self, f: &mut Formatter) -> fmt::Result {
        let fold = self.stages.len() > LISTED_STAGES;
        let mut kinds: Vec<Vec<&Stage>> = Vec::new();
        for stage in &self.stages {
            let kind = |stage: &Stage| {
                let place = InLayer::of(&stage.name)?;
                Some(format!("{} {} {} {:?}", place.stack, place.stage, stage.dtype, stage.shape))
            };
            let own = kind(stage).filter(|_| fold);
            match kinds.iter_mut().find(|stages| own.is_some() && kind(stages[0]) == own) {
                Some(stages) => stages.push(stage),
                None => kinds.push(vec![stage]),
            }
        }
        let rows = kinds.iter().map(|stages| {
            let Stage { name, dtype, shape, .. } = stages[0];
            let more = match stages.len() - 1 {
                0 => String::new(),
                more => format!(" (+{})", count(more, "layer")),
            };
            let peak = stages.iter().map(|stage| stage.peak).fold(0.0, f32::max);
            let finite = stages.iter().all(|stage| stage.non_finite == 0);
            let peak = if finite { format!("{peak:.2}") } else { "not finite".into() };
            [format!("{name}{more}"), dtype.clone(), format!("{shape:?}"), peak]
        });
        table(f, ["stage", "type", "shape", "peak"], 3, rows.collect())
    }
}

fn count(count: usize, noun: &str) -> String {
    match count {
        0 => format!("no {noun}s"),
        1 => format!("1 {noun}"),
        _ => format!("{count} {noun}s"),
    }
}

/// `135.2 M`, or with a unit, `269.0 MB`.
fn scaled(amount: usize, unit: &str) -> String {
    let power = (amount.max(1).ilog10() / 3).min(4);
    let prefix = ["", "k", "M", "G", "T"][power as usize];
    let value = amount as f64 / 1000f64.powi(power as i32);
    format!("{value:.*} {prefix}{unit}", usize::from(power > 0)).trim_end().into()
}

fn list(f: &mut Formatter, title: &str, names: &[String]) -> fmt::Result {
    if !names.is_empty() {
        writeln!(f, "\n{title}:")?;
    }
    names.iter().try_for_each(|name| writeln!(f, "  {}", name.escape_debug()))
}

/// The first `words` columns are aligned left, and the others right.
fn table<const N: usize>(
    f: &mut Formatter,
    head: [&str; N],
    words: usize,
    mut rows: Vec<[String; N]>,
) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    rows.iter_mut().flatten().for_each(|cell| *cell = one_line(&cell));
    rows.insert(0, head.map(String::from));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    writeln!(f)?;
    for row in &rows {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            if column < words {
                write!(f, "  {cell:width$}")
            } else {
                write!(f, "  {cell:>width$}")
            }?;
        }
        writeln!(f)?;
    }
    Ok(())
}
