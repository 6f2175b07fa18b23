//! Sends requests to Python, and gives it the weights and recorded tensors that it asks for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Code, Generic, Tensor};
use bloomery_runtime::Device;
use bloomery_runtime::internal::Matrix;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::process::{Process, Python};
use super::weights;
use crate::trace::Trace;
use crate::{Error, Result};

static MICROSECONDS_IN_PYTHON: AtomicU64 = AtomicU64::new(0);

/// The processor time that Python has spent on this program's requests.
pub fn time_in_python() -> Duration {
    Duration::from_micros(MICROSECONDS_IN_PYTHON.load(Ordering::Relaxed))
}

thread_local! {
    /// Set while servers share one Python, which it then holds once that has started.
    static KEPT: RefCell<Option<Vec<Rc<RefCell<Process>>>>> = const { RefCell::new(None) };
}

/// While the result lives, each server on this thread takes over the Python of the one before, as
/// importing PyTorch takes seconds.
pub fn keep_python() -> impl Sized {
    struct Keeper;
    impl Drop for Keeper {
        fn drop(&mut self) {
            KEPT.set(None);
        }
    }
    KEPT.set(Some(Vec::new()));
    Keeper
}

/// What Python may ask for tensors of.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Model(&'a Generic),
    Trace(&'a Trace),
}

#[derive(Deserialize)]
struct Question {
    what: String,
    owner: usize,
    name: String,
    rows: Option<[usize; 2]>,
}

pub struct Server<'a> {
    process: Rc<RefCell<Process>>,
    pub python: Python,
    pub device: Device,
    /// The codes that float weights are taken to have been quantized to.
    pub assumed_codes: Cell<Option<Code>>,
    owners: RefCell<HashMap<usize, Owner<'a>>>,
    last_id: Cell<usize>,
    /// Why the connection cannot be used any more.
    broken: RefCell<Option<Error>>,
}

impl<'a> Server<'a> {
    pub fn start(python: &Python, device: Device) -> Result<Rc<Self>> {
        let idle = KEPT.with_borrow(|kept| {
            kept.as_ref()?.first().filter(|own| Rc::strong_count(own) == 1).cloned()
        });
        let start = || if python.is_parent { Process::parent() } else { Process::start(python) };
        let (is_new, process) = match idle {
            Some(process) => (false, process),
            None => (true, Rc::new(RefCell::new(start()?))),
        };
        KEPT.with_borrow_mut(|kept| kept.iter_mut().for_each(|kept| *kept = vec![process.clone()]));
        let ((assumed_codes, owners, last_id, broken), python) =
            (Default::default(), python.clone());
        let server = Self { process, python, device, assumed_codes, owners, last_id, broken };
        if !is_new {
            server.call::<()>("forget", json!({}))?;
        } else if !server.python.is_parent {
            // A new Python answers once it has imported PyTorch.
            server.await_reply()??;
        }
        Ok(Rc::new(server))
    }

    /// A new id for something that Python is to hold.
    pub fn new_id(&self, owner: Option<Owner<'a>>) -> usize {
        self.last_id.update(|id| id + 1);
        self.owners.borrow_mut().extend(owner.map(|owner| (self.last_id.get(), owner)));
        self.last_id.get()
    }

    /// Calls the method `action` of Python's server.
    pub fn call<T: DeserializeOwned>(
        &self,
        action: &str,
        mut request: Value,
    ) -> Result<(T, Vec<Matrix>)> {
        self.check()?;
        request["do"] = action.into();
        request["threads"] = rayon::current_num_threads().into();
        let sent = self.process.borrow_mut().send(&request, &[]);
        let answer = sent.and_then(|()| self.await_reply());
        let (reply, matrices) = answer.map_err(|error| self.give_up(error))??;
        Ok((serde_json::from_value(reply).map_err(garbled)?, matrices))
    }

    /// Remembers a failure where no error can be returned, and gives it back.
    pub fn give_up(&self, error: Error) -> Error {
        self.broken.borrow_mut().get_or_insert(error);
        self.check().expect_err("it was just set")
    }

    /// Fails if any request has broken the connection, or was given up on.
    pub fn check(&self) -> Result<()> {
        let Some(error) = &*self.broken.borrow() else { return Ok(()) };
        let text = error.to_string();
        let (problem, hint) = text.split_once("\n\nhint: ").unwrap_or((&text, "check that file"));
        Err(Error::Python { problem: problem.into(), hint: hint.into() })
    }

    /// The outer error is the connection's, and the inner one the request's.
    fn await_reply(&self) -> Result<Result<(Value, Vec<Matrix>)>> {
        let mut process = self.process.borrow_mut();
        loop {
            let mut message = process.receive()?;
            let text = |key: &str| message.get(key).and_then(Value::as_str).map(String::from);
            if let Some(packages) = text("missing") {
                return Ok(Err(process.lacks(&packages)));
            }
            if let Some((problem, hint)) = text("problem").zip(text("hint")) {
                return Ok(Err(Error::Python { problem, hint }));
            }
            if let Some(question) = message.get("ask") {
                let Tensor { dtype, shape, data } =
                    self.answer(Question::deserialize(question).map_err(garbled)?)?;
                process.send(&json!({"dtype": dtype, "shape": shape}), &data)?;
            } else if let Some(reply) = message.get_mut("reply").map(Value::take) {
                let seconds = message["seconds"].as_f64().unwrap_or(0.0);
                MICROSECONDS_IN_PYTHON.fetch_add((1e6 * seconds) as u64, Ordering::Relaxed);
                let shapes =
                    Option::<Vec<[usize; 2]>>::deserialize(&message["shapes"]).map_err(garbled)?;
                let read = |[rows, width]: [usize; 2]| {
                    Ok(Matrix::new(width, process.receive_floats(rows * width)?))
                };
                return Ok(Ok((
                    reply,
                    shapes.into_iter().flatten().map(read).collect::<Result<_>>()?,
                )));
            }
        }
    }

    fn answer(&self, Question { what, owner, name, rows }: Question) -> Result<Tensor> {
        let rows = rows.map(|[start, end]| start..end);
        match self.owners.borrow().get(&owner) {
            Some(Owner::Model(model)) if what == "steps" => {
                weights::steps(model, &name, rows, self.assumed_codes.get())
            }
            Some(Owner::Model(model)) => weights::values(model, &name, rows),
            Some(Owner::Trace(trace)) => recorded(trace, &name),
            None => Err(garbled("it asked for a tensor of nothing")),
        }
    }
}

/// A tensor of `trace` by its stored name. A dump may have been cut to fewer tokens.
fn recorded(trace: &Trace, stored: &str) -> Result<Tensor> {
    let stage = trace.stored_names().into_iter().find(|(_, name)| name == stored);
    match stage
        .filter(|_| trace.origin.is_dump() && !trace.ids.is_empty())
        .and_then(|(stage, _)| trace.readings(&stage).ok())
    {
        Some(readings) if readings.len() == 1 => {
            let shape = [readings[0].tokens(), readings[0].width()];
            Ok(Tensor::from_f32(FloatType::F32, &shape, readings[0].values()))
        }
        _ => trace.stored_tensor(stored),
    }
}

fn garbled(cause: impl std::fmt::Display) -> Error {
    Error::Python {
        problem: format!("Python's answer cannot be read: {cause}"),
        hint: "check that the package `bloomery` and the program have the same version".into(),
    }
}
