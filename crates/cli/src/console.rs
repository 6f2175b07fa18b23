//! Results go to stdout, and progress, warnings and errors to stderr. Files supply much of the
//! text, so control characters are spelled out on the way.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bloomery_checkpoint::internal::some_of;
use bloomery_checkpoint::internal::text::{is_control, one_line, printable};
use bloomery_checkpoint::{self as checkpoint, Model, Progress, Unit};
use bloomery_verify::internal::Side;
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;

/// When stderr is not a terminal, a task is announced only if it covers at least this many bytes.
const ANNOUNCED_BYTES: u64 = 64 << 20;
/// When stderr is not a terminal, a running task prints a progress line this often.
const LOG_INTERVAL: Duration = Duration::from_secs(15);

pub struct Console {
    pub json: bool,
    bar: Mutex<ProgressBar>,
    log: Mutex<Option<Log>>,
}

/// The progress of a task that is logged in lines instead of drawn as a bar.
struct Log {
    task: String,
    unit: Unit,
    total: u64,
    done: u64,
    started: Instant,
    last_line: Instant,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self { json, bar: Mutex::new(ProgressBar::hidden()), log: Mutex::default() }
    }

    /// Prints a result, as text or as JSON.
    pub fn result(&self, text: impl Display, value: &impl Serialize) -> Result<()> {
        if !self.json {
            return self.print(&text.to_string()).map(drop);
        }
        // JSON requires only the codes below the space to be escaped.
        let mut json = String::new();
        for c in serde_json::to_string_pretty(value)?.chars() {
            match c > ' ' && is_control(c) {
                true => json += &format!("\\u{:04x}", u32::from(c)),
                false => json.push(c),
            }
        }
        self.write(&(json + "\n")).map(drop)
    }

    /// Prints to stdout. Returns false if the reader has closed the pipe.
    pub fn print(&self, text: &str) -> Result<bool> {
        self.write(&printable(text))
    }

    /// The same for a model's own text, which a pipe or a file gets exactly.
    pub fn generated(&self, text: &str) -> Result<bool> {
        if io::stdout().is_terminal() { self.print(text) } else { self.write(text) }
    }

    fn write(&self, text: &str) -> Result<bool> {
        self.bar().finish_and_clear();
        let mut stdout = io::stdout().lock();
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true).context("cannot write the result"),
        }
    }

    /// Prints one line to stderr.
    pub fn say(&self, text: impl Display) {
        self.say_lines(one_line(text));
    }

    pub fn say_lines(&self, text: impl Display) {
        self.bar().finish_and_clear();
        // With stderr closed there is nowhere left to complain.
        let _ = writeln!(io::stderr(), "{}", printable(text));
    }

    /// Prints the warnings and notes from opening `model`.
    pub fn opened(&self, model: &Model) {
        self.opened_side(Side::Model(model));
    }

    pub fn opened_side(&self, side: Side) {
        let (name, ledger) = match side {
            Side::Model(model) => (&model.name, &model.ledger),
            Side::Generic(model) => (&model.name, &model.ledger),
            Side::Live | Side::Trace(_) => return,
        };
        for warning in &ledger.warnings {
            self.say(format_args!("warning: {name}: {warning}"));
        }
        if !ledger.unknown_keys.is_empty() {
            self.say(format_args!(
                "note: {name}: unknown config keys: {}",
                some_of(&ledger.unknown_keys, 8)
            ));
        }
        if let Some((first, rule)) = ledger.ignored.first_key_value() {
            self.say(format_args!(
                "note: {name}: {} tensors are not read, such as `{first}`: {rule}",
                ledger.ignored.len()
            ));
        }
    }

    pub fn error(&self, error: &anyhow::Error) {
        self.say_lines(format_args!("error: {error:#}"));
        if self.json {
            let opening = match error.downcast_ref() {
                Some(bloomery_verify::Error::Checkpoint(error)) => Some(error),
                _ => error.downcast_ref(),
            };
            let mut value = json!({"error": format!("{error:#}")});
            if let Some(checkpoint::Error::Ledger(imbalance)) = opening {
                value["ledger"] = json!(imbalance);
            }
            let _ = self.result("", &value);
        }
    }

    fn log(&self) -> MutexGuard<'_, Option<Log>> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn bar(&self) -> MutexGuard<'_, ProgressBar> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Console {
    fn start(&self, task: &str, total: u64, unit: Unit) {
        *self.log() = None;
        if !io::stderr().is_terminal() {
            if unit == Unit::Bytes && total >= ANNOUNCED_BYTES {
                self.say(format_args!("{task} ({})", HumanBytes(total)));
            }
            let now = Instant::now();
            *self.log() =
                Some(Log { task: task.into(), unit, total, done: 0, started: now, last_line: now });
            return;
        }
        let template = match unit {
            _ if total == 0 => "{msg} {spinner}",
            Unit::Bytes => "{msg} [{bar:30}] {bytes}/{total_bytes}, {eta} left",
            Unit::Steps => "{msg} [{bar:30}] {pos}/{len}",
            Unit::SlowSteps => "{msg} [{bar:30}] {pos}/{len}, {eta} left",
        };
        let style =
            ProgressStyle::with_template(template).expect("valid template").progress_chars("=> ");
        let mut bar = self.bar();
        bar.finish_and_clear();
        *bar = ProgressBar::new(total).with_style(style).with_message(one_line(task));
        bar.enable_steady_tick(Duration::from_millis(200));
    }

    fn announce(&self, result: &str) {
        self.say(result);
    }

    fn advance(&self, amount: u64) {
        self.bar().inc(amount);
        let Some(Log { task, unit, total, done, started, last_line }) = &mut *self.log() else {
            return;
        };
        *done += amount;
        let is_first = *done == amount && *unit == Unit::SlowSteps;
        if amount > 0 && done < total && (is_first || last_line.elapsed() >= LOG_INTERVAL) {
            let left = started.elapsed().mul_f64((*total - *done) as f64 / *done as f64);
            *last_line = Instant::now();
            let count = match unit {
                Unit::Bytes => format!("{}/{}", HumanBytes(*done), HumanBytes(*total)),
                _ => format!("{done}/{total}"),
            };
            self.say(format_args!("{task}: {count}, {} left", HumanDuration(left)));
        }
    }
}
