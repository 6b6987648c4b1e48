//! Flax's msgpack files, which older versions of Orbax also wrote.
//!
//! Arrays are skipped and their places noted, so that a file of any size opens in little memory.

use std::io::{self, Read, Seek, SeekFrom};

use rmp::Marker;
use shardkeep_array::{DType, Dims, byte_size};

use crate::error::{Result, damaged, ensure, unsupported};
use crate::{ArrayInfo, Container, FormatError, RawArray, Role, Tree, Value, limits};

const CHUNKED: &str = "__msgpack_chunked_array__";

#[derive(Debug)]
pub struct Document {
    /// Its arrays are positions in `arrays`.
    pub tree: Tree<usize>,
    pub arrays: Vec<RawArray>,
}

impl Document {
    /// Whether a file that starts with these bytes looks like a msgpack map, list or array.
    pub fn is_announced_by(start: &[u8]) -> bool {
        matches!(start, [0x80] | [0x81..=0x9f | 0xc7..=0xc9 | 0xdc..=0xdf, ..])
    }

    /// Whether it starts as a state dict does, with a key that is a string. Files of many other
    /// kinds start like a list or a map, but not like that.
    pub fn starts_as_state_dict(start: &[u8]) -> bool {
        matches!(
            start,
            [0x81..=0x8f]
                | [0x81..=0x8f, 0xa0..=0xbf | 0xd9, ..]
                | [0xde, _, _, 0xa0..=0xbf | 0xd9, ..]
        )
    }

    /// Decodes a file of `size` bytes. A failed read of `file` is reported as damage too.
    pub fn decode(file: impl Read + Seek, size: u64) -> Result<Self> {
        let mut parser = Parser { file, at: 0, size, nodes: 0, arrays: Vec::new() };
        let tree = parser.tree(0)?;
        ensure!(parser.at == size, "has bytes past the end of its tree");
        tree.validate(parser.arrays.len())?;
        Ok(Self { tree, arrays: parser.arrays })
    }
}

/// What a marker and the length after it announce.
enum Token {
    Value(Value),
    Bytes(u64),
    List(u64),
    Map(u64),
    Extension(u64),
}

struct Parser<R> {
    file: R,
    at: u64,
    size: u64,
    nodes: usize,
    arrays: Vec<RawArray>,
}

fn malformed() -> FormatError {
    damaged!("has a malformed array")
}

fn unreadable(error: io::Error) -> FormatError {
    damaged!("cannot be read: {error}")
}

impl<R: Read + Seek> Parser<R> {
    fn advance(&mut self, count: u64) -> Result<()> {
        ensure!(count <= self.size - self.at, "is truncated");
        self.at += count;
        Ok(())
    }

    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        self.advance(count)?;
        let mut bytes = vec![0; count as usize];
        self.file.read_exact(&mut bytes).map_err(unreadable).map(|()| bytes)
    }

    fn unsigned(&mut self, size: usize) -> Result<u64> {
        self.advance(size as u64)?;
        let mut bytes = [0; 8];
        self.file.read_exact(&mut bytes[8 - size..]).map_err(unreadable)?;
        Ok(u64::from_be_bytes(bytes))
    }

    fn text(&mut self, length: u64) -> Result<Value> {
        let text = String::from_utf8(self.bytes(length)?);
        text.map(Value::Str).map_err(|_| damaged!("has a string that is not UTF-8"))
    }

    fn token(&mut self) -> Result<Token> {
        use Marker::*;

        let byte = self.unsigned(1)? as u8;
        // Markers of one kind are consecutive, and each doubles the width of the number after it.
        let mut number =
            |first: Marker, width: usize| self.unsigned(width << (byte - first.to_u8()));
        let value = match Marker::from_u8(byte) {
            Null => Value::None,
            True | False => Value::Bool(byte == True.to_u8()),
            FixPos(_) | FixNeg(_) => Value::Int((byte as i8).into()),
            U8 | U16 | U32 | U64 => Value::from_unsigned(number(U8, 1)?),
            I8 | I16 | I32 | I64 => {
                let unused = 64 - (8 << (byte - I8.to_u8()));
                Value::Int((number(I8, 1)? << unused) as i64 >> unused)
            }
            F32 => Value::Float(f32::from_bits(number(F32, 4)? as u32).into()),
            F64 => Value::Float(f64::from_bits(number(F64, 8)?)),
            FixStr(length) => self.text(length.into())?,
            Str8 | Str16 | Str32 => number(Str8, 1).and_then(|length| self.text(length))?,
            Bin8 | Bin16 | Bin32 => return number(Bin8, 1).map(Token::Bytes),
            FixArray(count) => return Ok(Token::List(count.into())),
            Array16 | Array32 => return number(Array16, 2).map(Token::List),
            FixMap(count) => return Ok(Token::Map(count.into())),
            Map16 | Map32 => return number(Map16, 2).map(Token::Map),
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 => {
                return Ok(Token::Extension(1 << (byte - FixExt1.to_u8())));
            }
            Ext8 | Ext16 | Ext32 => return number(Ext8, 1).map(Token::Extension),
            Reserved => return Err(damaged!("is not msgpack")),
        };
        Ok(Token::Value(value))
    }

    fn tree(&mut self, depth: usize) -> Result<Tree<usize>> {
        limits::check_depth(depth)?;
        self.nodes += 1;
        limits::check_nodes(self.nodes)?;
        let token = self.token()?;
        if let Token::List(count) | Token::Map(count) = token {
            limits::check_nodes(count as usize)?;
        }
        match token {
            Token::Value(value) => Ok(Tree::Value(value)),
            Token::Bytes(length) => self.bytes(length).map(Value::Bytes).map(Tree::Value),
            Token::List(count) => {
                let items = (0..count as i64).map(|i| Ok((i.into(), self.tree(depth + 1)?)));
                Ok(Tree::Branch(Container::List, items.collect::<Result<_>>()?))
            }
            Token::Map(count) => self.map(count, depth),
            Token::Extension(length) => {
                let kind = self.unsigned(1)?;
                let start = self.at;
                let tree = self.extension(kind, depth)?;
                ensure!(self.at - start == length, "has an extension of the wrong length");
                Ok(tree)
            }
        }
    }

    fn map(&mut self, count: u64, depth: usize) -> Result<Tree<usize>> {
        let first_array = self.arrays.len();
        let child = |_| match self.tree(depth + 1)? {
            Tree::Value(key) => Ok((key, self.tree(depth + 1)?)),
            _ => Err(unsupported!("has a key that is neither a string nor a number")),
        };
        let tree = Tree::Branch(Container::Dict, (0..count).map(child).collect::<Result<_, _>>()?);
        if tree.get(CHUNKED).is_none() {
            return Ok(tree);
        }
        let chunks = self.arrays.split_off(first_array);
        self.add(joined(&tree, &chunks, first_array).ok_or_else(malformed)?)
    }

    fn extension(&mut self, kind: u64, depth: usize) -> Result<Tree<usize>> {
        match kind {
            1 => self.array(Role::Array),
            3 => self.array(Role::Scalar),
            2 => match self.tree(depth + 1)?.children() {
                [(_, Tree::Value(Value::Float(a))), (_, Tree::Value(Value::Float(b)))] => {
                    Ok(Tree::Value(Value::Complex(*a, *b)))
                }
                _ => Err(damaged!("has a malformed complex number")),
            },
            4 => match self.tree(depth + 1)? {
                Tree::Branch(Container::List, items) => Ok(Tree::Branch(Container::Tuple, items)),
                _ => Err(damaged!("has a malformed tuple")),
            },
            _ => Err(unsupported!("has the msgpack extension {kind}, which Flax does not write")),
        }
    }

    /// A shape, the name of a dtype, and the elements.
    fn array(&mut self, role: Role) -> Result<Tree<usize>> {
        let (Token::List(3), Token::List(rank)) = (self.token()?, self.token()?) else {
            return Err(malformed());
        };
        limits::check_rank(rank as usize)?;
        let length = |_| match self.token()? {
            Token::Value(Value::Int(length)) => usize::try_from(length).map_err(|_| malformed()),
            _ => Err(malformed()),
        };
        let shape = (0..rank).map(length).collect::<Result<_, _>>()?;
        let (Token::Value(Value::Str(name)), Token::Bytes(size)) = (self.token()?, self.token()?)
        else {
            return Err(malformed());
        };
        let dtype = DType::from_name(&name)
            .ok_or_else(|| unsupported!("has an array of {name:?}, which is no number"))?;
        let start = self.at;
        self.advance(size)?;
        self.file.seek(SeekFrom::Current(size as i64)).map_err(unreadable)?;
        let parts = std::iter::once(start..self.at).collect();
        self.add(RawArray { info: ArrayInfo { shape, dtype, role }, parts })
    }

    fn add(&mut self, array: RawArray) -> Result<Tree<usize>> {
        let ArrayInfo { shape, dtype, role } = &array.info;
        let size = array.parts.iter().map(|part| (part.end - part.start) as usize).sum();
        limits::check_rank(shape.len())?;
        let fits_role = *role != Role::Scalar || shape.is_empty();
        if !fits_role || byte_size(shape, dtype.size()) != Some(size) {
            return Err(malformed());
        }
        self.arrays.push(array);
        Ok(Tree::Array(self.arrays.len() - 1))
    }
}

/// The array that Flax cut into flat `chunks`, which `tree` numbers from `first`.
fn joined(tree: &Tree<usize>, chunks: &[RawArray], first: usize) -> Option<RawArray> {
    // Flax stores a tuple as a dict whose keys count from "0", and may sort them as text.
    let items = |key: &str| {
        let numbered = |(key, item): &'_ (Value, Tree<usize>)| {
            Some((key.to_string().parse::<usize>().ok()?, item.clone()))
        };
        let mut items =
            tree.get(key)?.children().iter().map(numbered).collect::<Option<Vec<_>>>()?;
        items.sort_by_key(|item| item.0);
        let counts = items.iter().enumerate().all(|(i, item)| i == item.0);
        counts.then(|| items.into_iter().map(|item| item.1))
    };
    let length = |item| match item {
        Tree::Value(Value::Int(length)) => usize::try_from(length).ok(),
        _ => None,
    };
    let shape: Dims = items("shape")?.map(length).collect::<Option<_>>()?;
    let dtype = chunks.first()?.info.dtype;
    let mut parts = Vec::new();
    for item in items("chunks")? {
        let chunk =
            chunks.get(item.as_array()? - first).filter(|chunk| chunk.info.dtype == dtype)?;
        parts.extend_from_slice(&chunk.parts);
    }
    Some(RawArray { info: ArrayInfo { shape, dtype, role: Role::Array }, parts })
}
