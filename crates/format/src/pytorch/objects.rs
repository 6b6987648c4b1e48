//! The objects of a parsed pickle, and the questions that its readers ask of them.

use shardkeep_array::Dims;

use crate::error::{Result, damaged};
use crate::{Value, limits};

/// A position in [`Pickle::objects`].
pub(super) type Id = usize;
/// A module, and the name of a class, function or constant in it.
pub(super) type Name<'a> = (&'a str, &'a str);

pub(super) enum Object {
    Value(Value),
    Tuple(Vec<Id>),
    List(Vec<Id>),
    /// Each entry is a key and its value.
    Dict(Vec<[Id; 2]>),
    /// What Python would import.
    Global {
        module: Id,
        name: Id,
    },
    Call(Box<Call>),
    /// The description of something that is stored outside the pickle.
    Persistent(Id),
    /// The text completes "It is ...".
    Other(&'static str),
}

/// What Python would make by calling a class or a function, and would then fill.
pub(super) struct Call {
    pub callee: Id,
    /// `None` if they are not just a tuple.
    pub arguments: Option<Id>,
    pub state: Option<Id>,
    /// What was put in it as in a dict.
    pub entries: Vec<[Id; 2]>,
    /// Whether anything was appended to it as to a list.
    pub has_items: bool,
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

impl Pickle {
    pub fn value(&self, id: Id) -> Option<&Value> {
        if let Object::Value(value) = &self.objects[id] { Some(value) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Str(text) = self.value(id)? { Some(text) } else { None }
    }

    pub fn unsigned(&self, id: Id) -> Option<usize> {
        if let Value::Int(number) = *self.value(id)? { number.try_into().ok() } else { None }
    }

    /// The items of a tuple or a list.
    pub fn items(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::Tuple(items) | Object::List(items) => Some(items),
            _ => None,
        }
    }

    pub fn entries(&self, id: Id) -> Option<&[[Id; 2]]> {
        if let Object::Dict(entries) = &self.objects[id] { Some(entries) } else { None }
    }

    /// The value under `key`, if that is among a dict's first few keys.
    pub fn field(&self, id: Id, key: &str) -> Option<Id> {
        let mut first = self.entries(id)?.iter().take(8);
        first.find(|entry| self.text(entry[0]) == Some(key)).map(|entry| entry[1])
    }

    pub fn name(&self, id: Id) -> Option<Name<'_>> {
        // PyTorch's older layout stores the class of a module together with its source code.
        let id = match self.objects[id] {
            Object::Persistent(description) => match *self.items(description)? {
                [kind, class, ..] if self.text(kind) == Some("module") => class,
                _ => return None,
            },
            _ => id,
        };
        let Object::Global { module, name } = self.objects[id] else { return None };
        Some((self.text(module)?, self.text(name)?))
    }

    pub fn call(&self, id: Id) -> Option<&Call> {
        if let Object::Call(call) = &self.objects[id] { Some(call) } else { None }
    }

    /// The callee and the arguments of a call.
    pub fn signature(&self, call: &Call) -> Option<(Name<'_>, &[Id])> {
        Some((self.name(call.callee)?, self.items(call.arguments?)?))
    }

    /// The same, for an object that was not changed after the call that made it.
    pub fn made_by(&self, id: Id) -> Option<(Name<'_>, &[Id])> {
        let call = self.call(id)?;
        let is_unchanged = call.state.is_none() && call.entries.is_empty() && !call.has_items;
        self.signature(call).filter(|_| is_unchanged)
    }

    /// A shape, or strides.
    pub fn dims(&self, id: Id) -> Result<Dims> {
        let malformed = || damaged!("has an array with a malformed shape or strides");
        let id = match self.made_by(id) {
            Some((("torch", "Size"), &[lengths])) => lengths,
            _ => id,
        };
        let items = self.items(id).ok_or_else(malformed)?;
        limits::check_rank(items.len())?;
        items.iter().map(|&item| self.unsigned(item).ok_or_else(malformed)).collect()
    }

    /// A copy of a byte string. Protocol 2 has no opcode for one, and spells it as Latin-1 text.
    pub fn bytes(&self, id: Id) -> Result<Option<Vec<u8>>> {
        if let Some(Value::Bytes(bytes)) = self.value(id) {
            return Ok(Some(bytes.clone()));
        }
        match self.made_by(id) {
            Some((("builtins" | "__builtin__", "bytes"), [])) => Ok(Some(Vec::new())),
            Some((("_codecs", "encode"), &[text, codec])) if self.text(codec) == Some("latin1") => {
                let encode = |text: &str| text.chars().map(|c| u8::try_from(c).ok()).collect();
                let bytes: Option<Vec<u8>> = self.text(text).and_then(encode);
                bytes.map(Some).ok_or_else(|| damaged!("has a malformed byte string"))
            }
            _ => Ok(None),
        }
    }
}
