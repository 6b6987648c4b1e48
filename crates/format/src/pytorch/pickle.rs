//! Parses a pickle of protocols 2 to 5 as data. Where Python would import or call something, this
//! only notes the name and the arguments.
//!
//! Objects lie in one list and refer to each other by position. So a cycle, an object that is used
//! a million times, and any depth of nesting cost no more here than their opcodes do.

use std::collections::HashMap;
use std::io::BufRead;

use num_bigint::BigInt;

use super::objects::{Call, Id, Object, Pickle};
use crate::error::{Result, damaged, ensure, unsupported};
use crate::{FormatError, Value, limits};

const PROTO: u8 = 0x80;
const STOP: u8 = b'.';

/// Parses the pickle at the start of `stream`, which has `size` bytes left. Returns its length too.
pub(super) fn parse(stream: &mut dyn BufRead, size: u64) -> Result<(Pickle, u64)> {
    let (objects, stack, marks, memo) = Default::default();
    let mut parser = Parser { stream, at: 0, size, objects, stack, marks, memo };
    if !matches!(parser.array()?, [PROTO, 2..=5]) {
        return Err(unsupported!("has no pickle of the protocols 2 to 5 where one should start"));
    }
    for _ in 0..limits::PICKLE_OPCODES {
        let [opcode] = parser.array()?;
        if opcode == STOP {
            let root = parser.pop()?;
            return Ok((Pickle { objects: parser.objects, root }, parser.at));
        }
        parser.step(opcode)?;
    }
    Err(damaged!("has a pickle of more than {} opcodes", limits::PICKLE_OPCODES))
}

struct Parser<'a> {
    stream: &'a mut dyn BufRead,
    at: u64,
    size: u64,
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// Heights of the stack, at which groups of items start.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Parser<'_> {
    /// Does one opcode. The comments have their names in Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'0' => drop(self.take(1)?),               // POP
            b'1' => drop(self.take_marked()?),         // POP_MARK
            b'2' => self.stack.push(self.top()?),      // DUP
            0x95 => drop(self.number(8)?),             // FRAME

            // BINPUT, LONG_BINPUT, MEMOIZE, BINGET and LONG_BINGET
            b'q' => self.number(1).and_then(|key| self.remember(key))?,
            b'r' => self.number(4).and_then(|key| self.remember(key))?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'h' => self.number(1).and_then(|key| self.recall(key))?,
            b'j' => self.number(4).and_then(|key| self.recall(key))?,

            // APPEND, APPENDS, SETITEM, SETITEMS and ADDITEMS
            b'a' => self.take(1).and_then(|items| self.append(items))?,
            b'e' => self.take_marked().and_then(|items| self.append(items))?,
            b's' => self.take(2).and_then(|entries| self.set_items(entries))?,
            b'u' => self.take_marked().and_then(|entries| self.set_items(entries))?,
            0x90 => drop(self.take_marked()?),

            b'b' => self.pop().and_then(|state| self.set_state(state))?, // BUILD
            _ => {
                let object = self.object(opcode)?;
                let id = self.add(object);
                self.stack.push(id);
            }
        }
        Ok(())
    }

    /// What an opcode makes that pushes a new object.
    fn object(&mut self, opcode: u8) -> Result<Object> {
        let integer = |value| Object::Value(Value::Int(value));
        Ok(match opcode {
            b'N' => Object::Value(Value::None),                        // NONE
            0x88 | 0x89 => Object::Value(Value::Bool(opcode == 0x88)), // NEWTRUE, NEWFALSE
            b'G' => Object::Value(Value::Float(f64::from_be_bytes(self.array()?))), // BINFLOAT

            // BININT1, BININT2, BININT, LONG1, LONG4, and INT, which Python 2 used past 32 bits
            b'K' => integer(self.number(1)? as i64),
            b'M' => integer(self.number(2)? as i64),
            b'J' => integer(i32::from_le_bytes(self.array()?).into()),
            0x8a => long(&self.counted(1)?),
            0x8b => long(&self.counted(4)?),
            b'I' => integer(self.line()?.parse().map_err(|_| self.malformed())?),

            // SHORT_BINUNICODE, BINUNICODE and BINUNICODE8
            0x8c => text(self.counted(1)?),
            b'X' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            // SHORT_BINBYTES, BINBYTES, BINBYTES8 and BYTEARRAY8
            b'C' => Object::Value(Value::Bytes(self.counted(1)?)),
            b'B' => Object::Value(Value::Bytes(self.counted(4)?)),
            0x8e | 0x96 => Object::Value(Value::Bytes(self.counted(8)?)),
            // SHORT_BINSTRING and BINSTRING
            b'U' => old_string(self.counted(1)?),
            b'T' => old_string(self.counted(4)?),

            b')' => Object::Tuple(Vec::new()), // EMPTY_TUPLE
            b't' => Object::Tuple(self.take_marked()?), // TUPLE
            0x85..=0x87 => Object::Tuple(self.take(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b']' => Object::List(Vec::new()),  // EMPTY_LIST
            b'}' => Object::Dict(Vec::new()),  // EMPTY_DICT
            0x8f => Object::Other("a set"),    // EMPTY_SET
            0x91 => self.take_marked().map(|_| Object::Other("a set"))?, // FROZENSET

            // GLOBAL and STACK_GLOBAL
            b'c' => {
                let names = [self.line()?, self.line()?];
                let [module, name] = names.map(|name| self.add(Object::Value(Value::Str(name))));
                Object::Global { module, name }
            }
            0x93 => {
                let name = self.pop()?;
                Object::Global { module: self.pop()?, name }
            }
            // EXT1, EXT2 and EXT4
            0x82..=0x84 => {
                self.number(1 << (opcode - 0x82))?;
                Object::Other("an entry of Python's extension registry")
            }
            b'Q' => Object::Persistent(self.pop()?), // BINPERSID

            // REDUCE and NEWOBJ, then NEWOBJ_EX and OBJ, whose arguments have other forms
            b'R' | 0x81 => {
                let arguments = self.pop()?;
                call(self.pop()?, Some(arguments))
            }
            0x92 => call(self.take(3)?[0], None),
            b'o' => call(*self.take_marked()?.first().ok_or_else(|| self.malformed())?, None),
            _ => return Err(self.malformed()),
        })
    }

    fn malformed(&self) -> FormatError {
        damaged!("has a pickle that is malformed before its byte {}", self.at)
    }

    fn add(&mut self, object: Object) -> Id {
        self.objects.push(object);
        self.objects.len() - 1
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| self.malformed())
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.take(1)?[0])
    }

    /// The top `count` objects, which no mark may divide.
    fn take(&mut self, count: usize) -> Result<Vec<Id>> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= floor);
        let start = start.ok_or_else(|| self.malformed())?;
        Ok(self.stack.split_off(start))
    }

    fn take_marked(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().ok_or_else(|| self.malformed())?;
        Ok(self.stack.drain(start..).collect())
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<()> {
        let id = *self.memo.get(&key).ok_or_else(|| self.malformed())?;
        self.stack.push(id);
        Ok(())
    }

    fn append(&mut self, more: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        match &mut self.objects[top] {
            Object::List(items) => items.extend(more),
            Object::Call(call) => call.has_items = true,
            _ => return Err(self.malformed()),
        }
        Ok(())
    }

    fn set_items(&mut self, keys_and_values: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        match (&mut self.objects[top], keys_and_values.as_chunks()) {
            (Object::Dict(entries), (more, [])) => entries.extend(more),
            (Object::Call(call), (more, [])) => call.entries.extend(more),
            _ => return Err(self.malformed()),
        }
        Ok(())
    }

    fn set_state(&mut self, state: Id) -> Result<()> {
        let top = self.top()?;
        let Object::Call(call) = &mut self.objects[top] else { return Err(self.malformed()) };
        call.state = Some(state);
        Ok(())
    }

    fn advance(&mut self, count: u64) -> Result<()> {
        ensure!(count <= self.size - self.at, "has a pickle that is truncated");
        self.at += count;
        let most = limits::METADATA_BYTES;
        ensure!(self.at <= most as u64, "has a pickle of more than {most} bytes");
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.stream.read_exact(out).map_err(|error| damaged!("cannot be read: {error}"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.advance(N as u64)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// An unsigned number of `width` bytes.
    fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.advance(width as u64)?;
        self.fill(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count, which takes `width` bytes.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let count = self.number(width)?;
        self.advance(count)?;
        let mut bytes = vec![0; count as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        loop {
            match self.array()? {
                [b'\n'] => return String::from_utf8(line).map_err(|_| self.malformed()),
                [byte] => line.push(byte),
            }
        }
    }
}

fn call(callee: Id, arguments: Option<Id>) -> Object {
    let call = Call { callee, arguments, state: None, entries: Vec::new(), has_items: false };
    Object::Call(Box::new(call))
}

fn long(bytes: &[u8]) -> Object {
    let number = BigInt::from_signed_bytes_le(bytes);
    let big = |_| Value::BigInt(format!("{number:#x}"));
    Object::Value(i64::try_from(&number).map_or_else(big, Value::Int))
}

fn text(bytes: Vec<u8>) -> Object {
    match String::from_utf8(bytes) {
        Ok(text) => Object::Value(Value::Str(text)),
        Err(_) => Object::Other("a string that is not Unicode"),
    }
}

/// Python 2 had one type for text and bytes. `torch.load` takes it for UTF-8.
fn old_string(bytes: Vec<u8>) -> Object {
    let bytes_instead = |error: std::string::FromUtf8Error| Value::Bytes(error.into_bytes());
    Object::Value(String::from_utf8(bytes).map_or_else(bytes_instead, Value::Str))
}
