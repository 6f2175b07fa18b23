//! What a verdict on log-probabilities allowed for, and what it cannot exclude.

use super::assess::{Group, Precision};
use super::findings::{Findings, brief};
use super::tokens::Token;
use crate::endpoint::Purpose;
use crate::phrase::counted;
use crate::schema::{Healthy, Report, Untested};

pub fn write(findings: &Findings, report: &mut Report) {
    allowances(findings, report);
    let passed_over = findings.judge.tokens.iter().filter_map(Token::passed_over).count();
    report.notes.extend((passed_over > 0).then(|| {
        let tokens = counted(passed_over, "token");
        format!("at a temperature of 0 the server passed over its own likeliest for {tokens}: its sampler has a penalty or a bias")
    }));
    if report.findings.is_empty() {
        report.untested =
            untested(findings).into_iter().map(|(id, detail)| Untested { id, detail }).collect();
    }
}

fn allowances(findings: &Findings, report: &mut Report) {
    let (after, allowance, engine) =
        (findings.after(), findings.judge.allowance, findings.engine());
    let Some(precision) = after.precision_of(|_| true) else { return };
    let is_text = findings.judge.tokens.iter().all(Token::is_choice);
    let bits = after.bits.map_or(String::new(), |bits| {
        format!(
            "as much as rounding the model's weights to {} {bits:.1} bits would give",
            if is_text { "at most" } else { "about" }
        )
    });
    let (id, detail) = match precision {
        Precision::F16 | Precision::Bf16 if is_text => return,
        Precision::F16 => ("precision", format!("{engine}'s noise is no more than that of f16")),
        Precision::Bf16 => ("precision", format!("{engine}'s noise is no more than that of bf16")),
        Precision::Assumed => {
            return report
                .healthy
                .extend(allowance.assumed.describe().into_iter().map(|own| own.0));
        }
        Precision::EightBits if allowance.weights.is_some() => (
            "quantized-weights",
            format!("{engine}'s weights or its cache are quantized: its noise is {bits}"),
        ),
        Precision::EightBits if allowance.is_known_quantized => (
            "int8-activations",
            format!("{engine}'s noise is that of 8-bit activations or an 8-bit cache"),
        ),
        Precision::EightBits => {
            ("quantized-cache", format!("{engine}'s noise is that of an 8-bit cache"))
        }
        Precision::Weights if allowance.is_known_quantized => {
            ("quantized-weights", format!("{engine} is quantized: its noise is {bits}"))
        }
        Precision::Weights => (
            "quantized-weights",
            format!(
                "{engine} seems to be quantized: its noise is {bits}. If it is not, that is a fault, which `--strict` reports"
            ),
        ),
    };
    let healthy = Healthy { id, detail };
    report.losses.extend(
        (id != "precision").then(|| (healthy.clone(), after.groups[0].group.name().into())),
    );
    report.healthy.push(healthy);
}

fn untested(findings: &Findings) -> Vec<(&'static str, String)> {
    let (after, evidence, engine) = (findings.after(), findings.evidence, findings.engine());
    let closer =
        format!("to check every stage, start {engine} under `bloomery diff MODEL -- COMMAND`");
    let mut all = vec![(
        "small-faults",
        match findings.kl(after, |_| true) {
            None => format!(
                "faults that change no greedy token, as the server gives no log-probabilities; {closer}"
            ),
            Some(kl) if after.precision() == Precision::Weights => format!(
                "any other fault of up to that size, a KL of {}, such as a wrong weight or a missing adapter; give the quantized checkpoint as REF, or, {closer}",
                brief(kl)
            ),
            Some(_) => format!(
                "faults that move the log-probabilities less than that noise does; {closer}"
            ),
        },
    )];
    let settings = findings.judge.models.reference.settings();
    let longest = findings.judge.tokens.iter().map(Token::position).max().unwrap_or(0);
    let Some(server) = &evidence.server else { return all };
    if settings.context.is_none_or(|context| context > 2 * longest) {
        let limit =
            server.context.filter(|&own| settings.context.is_some_and(|context| own < context));
        let limit =
            limit.map_or(String::new(), |tokens| format!(", and the server holds only {tokens}"));
        all.push((
            "long-prompts",
            format!("prompts of over {longest} tokens{limit}; `--context N` sends a longer one"),
        ));
    }
    if evidence.sequences.iter().all(|own| own.purpose != Purpose::Own) {
        let has = |group| after.groups.iter().any(|own| own.group == group);
        let chats = || evidence.sequences.iter().filter(|own| own.prompt.is_chat());
        all.extend(
            (!has(Group::Chat))
                .then(|| ("chat", "the chat template, as no chat was compared".into())),
        );
        let has_stopped = chats().any(|own| own.has_stopped);
        all.extend(
            (!has_stopped)
                .then(|| ("stop-token", "the stop token, as no reply came to its end".into())),
        );
    } else {
        all.push((
            "other-probes",
            "cached prefixes, concurrency and chats, which are sent where no prompt is given"
                .into(),
        ));
    }
    if settings.has_choices {
        all.push((
            "single-tokens",
            "a fault in under a tenth of the tokens, as those may have taken other experts".into(),
        ));
    }
    all
}
