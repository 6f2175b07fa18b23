//! Reads the pickle of a torch state dict as data. Nothing is imported or called: the few globals
//! that describe tensors are known by name, and any other is refused.

use std::collections::HashMap;

use crate::Dtype;

/// A tensor takes about 30 opcodes, so this allows 250,000 of them and bounds the memory used.
const MAX_OPCODES: usize = 1 << 23;
const MAX_TENSORS: usize = 1 << 19;
const MAX_RANK: usize = 8;
const MAX_NAME_BYTES: usize = 1024;

/// A tensor as a view of a storage. The offset and the strides count elements.
#[derive(Clone, Debug, PartialEq)]
pub struct View<'a> {
    pub storage: &'a str,
    pub dtype: Dtype,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Global {
    OrderedDict,
    /// `_rebuild_tensor_v2`, or `_v3`, which names the dtype itself.
    Tensor,
    Parameter,
    /// A storage class or a dtype.
    Type(Dtype),
}

/// Values refer to each other by index, so cycles and deep nesting need no recursion.
type Id = usize;

enum Value<'a> {
    /// None, a boolean or a float, which no tensor depends on.
    Other,
    Int(i64),
    Text(&'a str),
    Sequence(Vec<Id>),
    /// Keys and values, in turn.
    Dict(Vec<Id>),
    Global(Global),
    Storage(&'a str, Dtype),
    Tensor(Box<View<'a>>),
}

type Result<T> = std::result::Result<T, String>;

fn malformed() -> String {
    "has a malformed pickle".into()
}

fn too_large() -> String {
    "has a pickle far larger than any state dict".into()
}

/// The allowlist.
fn global(module: &str, name: &str) -> Result<Global> {
    let dtype = |dtype| Ok(Global::Type(dtype));
    match (module, name) {
        ("collections", "OrderedDict") => Ok(Global::OrderedDict),
        ("torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor_v3") => Ok(Global::Tensor),
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => {
            Ok(Global::Parameter)
        }
        ("torch", "DoubleStorage") => dtype(Dtype::F64),
        ("torch", "FloatStorage") => dtype(Dtype::F32),
        ("torch", "HalfStorage") => dtype(Dtype::F16),
        ("torch", "BFloat16Storage") => dtype(Dtype::BF16),
        ("torch", "LongStorage") => dtype(Dtype::I64),
        ("torch", "IntStorage") => dtype(Dtype::I32),
        ("torch", "ShortStorage") => dtype(Dtype::I16),
        ("torch", "CharStorage") => dtype(Dtype::I8),
        ("torch", "ByteStorage") | ("torch.storage", "UntypedStorage") => dtype(Dtype::U8),
        ("torch", "BoolStorage") => dtype(Dtype::BOOL),
        ("torch", "ComplexFloatStorage") => dtype(Dtype::C64),
        ("torch", "float8_e4m3fn") => dtype(Dtype::F8_E4M3),
        ("torch", "float8_e5m2") => dtype(Dtype::F8_E5M2),
        ("torch", "float8_e8m0fnu") => dtype(Dtype::F8_E8M0),
        ("torch", "uint16") => dtype(Dtype::U16),
        ("torch", "uint32") => dtype(Dtype::U32),
        ("torch", "uint64") => dtype(Dtype::U64),
        _ => Err(format!(
            "asks for `{}.{}`, which is not part of a plain state dict; nothing was run",
            module.escape_debug(),
            name.escape_debug()
        )),
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

/// The tensors of a pickled state dict, or what is wrong with it.
pub fn state_dict(pickle: &[u8]) -> Result<Vec<(String, View<'_>)>> {
    let mut machine = Machine { input: pickle, ..Machine::default() };
    for _ in 0..MAX_OPCODES {
        match machine.take(1)?[0] {
            b'.' => return machine.finish(),
            opcode => machine.step(opcode)?,
        }
    }
    Err(too_large())
}

impl<'a> Machine<'a> {
    /// The opcodes are those of Python's `pickletools`, protocols 2 to 5.
    fn step(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                let slot = if opcode == 0x94 { self.memo.len() } else { self.slot(opcode)? };
                self.memo.insert(slot, *self.stack.last().ok_or_else(malformed)?);
                return Ok(());
            }
            b'h' | b'j' => {
                let slot = self.slot(opcode)?;
                self.stack.push(*self.memo.get(&slot).ok_or_else(malformed)?);
                return Ok(());
            }
            b'a' | b's' | b'e' | b'u' => {
                let items = match opcode {
                    b'a' => self.pop(1)?,
                    b's' => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                match &mut self.values[*self.stack.last().ok_or_else(malformed)?] {
                    Value::Sequence(all) | Value::Dict(all) => all.extend(items),
                    _ => return Err(malformed()),
                }
                return Ok(());
            }
            // BUILD sets a state dict's `_metadata`, which holds only version numbers.
            b'b' => return self.pop(1).map(drop),
            b'N' | 0x88 | 0x89 => Value::Other,
            b'G' => self.take(8).map(|_| Value::Other)?,
            b'K' => Value::Int(self.unsigned(1)? as i64),
            b'M' => Value::Int(self.unsigned(2)? as i64),
            b'J' => Value::Int((self.unsigned(4)? as i32).into()),
            0x8a => match self.unsigned(1)? {
                0 => Value::Int(0),
                len @ 1..=8 => {
                    let spare = 64 - 8 * len;
                    Value::Int((self.unsigned(len)? as i64) << spare >> spare)
                }
                len => self.take(len).map(|_| Value::Other)?,
            },
            b'X' | 0x8c => {
                let len = self.unsigned(if opcode == b'X' { 4 } else { 1 })?;
                Value::Text(self.text(len)?)
            }
            b'}' => Value::Dict(Vec::new()),
            b']' | b')' => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.pop(usize::from(opcode - 0x84))?),
            b't' => Value::Sequence(self.pop_to_mark()?),
            b'c' => Value::Global(global(self.line()?, self.line()?)?),
            0x93 => match self.pop(2)?.iter().map(|&id| &self.values[id]).collect::<Vec<_>>()[..] {
                [Value::Text(module), Value::Text(name)] => Value::Global(global(module, name)?),
                _ => return Err(malformed()),
            },
            b'Q' => {
                let id = self.pop(1)?[0];
                match self.items(id)?[..] {
                    [_, Value::Global(Global::Type(dtype)), Value::Text(key), ..] => {
                        Value::Storage(key, *dtype)
                    }
                    _ => return Err(malformed()),
                }
            }
            b'R' => {
                let call = self.pop(2)?;
                self.reduce(call[0], call[1])?
            }
            _ => return Err(format!("uses pickle opcode {opcode:#04x}, as no state dict does")),
        };
        self.stack.push(self.values.len());
        self.values.push(value);
        Ok(())
    }

    fn reduce(&self, function: Id, arguments: Id) -> Result<Value<'a>> {
        use Value::{Global as Known, Sequence, Storage};
        match (&self.values[function], &self.items(arguments)?[..]) {
            (Known(Global::OrderedDict), []) => Ok(Value::Dict(Vec::new())),
            (Known(Global::Parameter), [Value::Tensor(view), ..]) => {
                Ok(Value::Tensor(view.clone()))
            }
            (
                Known(Global::Tensor),
                [
                    Storage(storage, stored),
                    offset,
                    Sequence(shape),
                    Sequence(strides),
                    _,
                    _,
                    rest @ ..,
                ],
            ) if shape.len() == strides.len() && shape.len() <= MAX_RANK => {
                let mut dtype = *stored;
                for extra in rest {
                    match extra {
                        Known(Global::Type(own)) => dtype = *own,
                        Value::Dict(flags) if !flags.is_empty() => {
                            return Err("holds a lazily negated or conjugated tensor".into());
                        }
                        _ => {}
                    }
                }
                let sizes = |ids: &[Id]| {
                    ids.iter().map(|&id| size(&self.values[id])).collect::<Result<_>>()
                };
                let (offset, shape, strides) = (size(offset)?, sizes(shape)?, sizes(strides)?);
                Ok(Value::Tensor(Box::new(View { storage, dtype, offset, shape, strides })))
            }
            _ => Err(malformed()),
        }
    }

    fn finish(mut self) -> Result<Vec<(String, View<'a>)>> {
        let top = self.pop(1)?[0];
        let Value::Dict(items) = &self.values[top] else {
            return Err("holds something other than a state dict".into());
        };
        let mut tensors = Vec::new();
        for &[key, value] in items.as_chunks().0 {
            let name = match self.values[key] {
                Value::Text(name) if name.len() <= MAX_NAME_BYTES => name,
                _ => return Err(malformed()),
            };
            let view = |value: &Value<'a>| match value {
                Value::Tensor(view) => Ok((**view).clone()),
                _ => Err(format!("holds `{name}`, which is not a tensor")),
            };
            match self.items(value) {
                Ok(list) => {
                    for (index, item) in list.into_iter().enumerate() {
                        tensors.push((format!("{name}.{index}"), view(item)?));
                    }
                }
                Err(_) => tensors.push((name.into(), view(&self.values[value])?)),
            }
            if tensors.len() > MAX_TENSORS {
                return Err(too_large());
            }
        }
        Ok(tensors)
    }

    /// The items of a short tuple: the arguments of a call, a storage's id, or a module's outputs.
    fn items(&self, id: Id) -> Result<Vec<&Value<'a>>> {
        match &self.values[id] {
            Value::Sequence(ids) if ids.len() <= 8 => {
                Ok(ids.iter().map(|&id| &self.values[id]).collect())
            }
            _ => Err(malformed()),
        }
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Id>> {
        let rest = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.split_off(rest))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        Ok(self.stack.split_off(mark.ok_or_else(malformed)?))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.input.split_off(..count).ok_or_else(malformed)
    }

    fn unsigned(&mut self, bytes: usize) -> Result<usize> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn slot(&mut self, opcode: u8) -> Result<usize> {
        self.unsigned(if matches!(opcode, b'q' | b'h') { 1 } else { 4 })
    }

    fn text(&mut self, len: usize) -> Result<&'a str> {
        str::from_utf8(self.take(len)?).map_err(|_| malformed())
    }

    fn line(&mut self) -> Result<&'a str> {
        let end = self.input.iter().take(MAX_NAME_BYTES).position(|&byte| byte == b'\n');
        Ok(self.text(end.ok_or_else(malformed)? + 1)?.trim_end_matches('\n'))
    }
}

fn size(value: &Value) -> Result<usize> {
    match value {
        Value::Int(value) => usize::try_from(*value).map_err(|_| malformed()),
        _ => Err(malformed()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `{"w": HalfStorage "0" at offset 1, shape (2, 3), strides (1, 2)}`, in protocol 2.
    const ONE_TENSOR: &[u8] = b"\x80\x02}q\0X\x01\0\0\0wctorch._utils\n_rebuild_tensor_v2\n\
        ((X\x07\0\0\0storagectorch\nHalfStorage\nX\x01\0\0\x000X\x03\0\0\0cpuK\x07tQ\
        K\x01K\x02K\x03\x86K\x01K\x02\x86\x89ccollections\nOrderedDict\n)RtRs.";

    #[test]
    fn a_tensor_is_read_as_a_view() {
        let (shape, strides) = (vec![2, 3], vec![1, 2]);
        let view = View { storage: "0", dtype: Dtype::F16, offset: 1, shape, strides };
        assert_eq!(state_dict(ONE_TENSOR).unwrap(), [("w".into(), view)]);
    }

    #[test]
    fn a_global_outside_the_allowlist_is_refused_by_name() {
        let by_line = b"\x80\x02cbuiltins\nprint\n)R.";
        let by_stack = b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R.";
        for pickle in [&by_line[..], by_stack] {
            assert!(state_dict(pickle).unwrap_err().contains("`builtins.print`"));
        }
    }

    #[test]
    fn a_cut_pickle_is_an_error_and_a_damaged_one_never_panics() {
        assert!((0..ONE_TENSOR.len()).all(|len| state_dict(&ONE_TENSOR[..len]).is_err()));
        let mut rng = fastrand::Rng::with_seed(5);
        let refused = (0..20_000).filter(|_| {
            let mut bytes = ONE_TENSOR.to_vec();
            (0..2).for_each(|_| bytes[rng.usize(..ONE_TENSOR.len())] = rng.u8(..));
            state_dict(&bytes).is_err()
        });
        assert!(refused.count() > 10_000);
    }

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        let pickle = [&b"\x80\x02)"[..], &[0x85; 500_000], b"."].concat();
        assert_eq!(state_dict(&pickle).unwrap_err(), "holds something other than a state dict");
    }
}
