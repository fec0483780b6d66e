//! PMIx's encodings of numbers, strings and typed values.
//!
//! The standard does not describe these; OpenPMIx's `bfrops` framework defines them. Each item of
//! a message has a count before it, while the fields within an item do not.

use bytes::{Buf, BufMut, Bytes};

/// The most items in one message, however they nest.
const MAX_ITEMS: u64 = 1 << 20;
const MAX_DEPTH: u8 = 8;
/// Marks an info as narrowing the one before it.
const QUALIFIER: u32 = 8;

/// The numbers of the data types.
mod kind {
    pub const UNDEFINED: u16 = 0;
    pub const BOOL: u16 = 1;
    pub const BYTE: u16 = 2;
    pub const STRING: u16 = 3;
    pub const SIZE: u16 = 4;
    pub const PID: u16 = 5;
    pub const INT: u16 = 6;
    pub const INT8: u16 = 7;
    pub const INT16: u16 = 8;
    pub const INT32: u16 = 9;
    pub const INT64: u16 = 10;
    pub const UINT: u16 = 11;
    pub const UINT8: u16 = 12;
    pub const UINT16: u16 = 13;
    pub const UINT32: u16 = 14;
    pub const UINT64: u16 = 15;
    pub const FLOAT: u16 = 16;
    pub const DOUBLE: u16 = 17;
    pub const TIME: u16 = 19;
    pub const STATUS: u16 = 20;
    pub const PROC: u16 = 22;
    pub const INFO: u16 = 24;
    pub const BYTE_OBJECT: u16 = 27;
    pub const PERSISTENCE: u16 = 30;
    pub const POINTER: u16 = 31;
    pub const SCOPE: u16 = 32;
    pub const RANGE: u16 = 33;
    pub const ARRAY: u16 = 39;
    pub const RANK: u16 = 40;
    pub const COMPRESSED_STRING: u16 = 42;
    pub const ENVAR: u16 = 46;
    pub const COMPRESSED_BYTE_OBJECT: u16 = 59;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::pmi) enum Encoding {
    /// Big-endian integers of fixed width.
    V3,
    /// Base-128 integers, zigzagged when signed.
    V41,
}

/// A message that ends early, contradicts itself or holds a type that we do not know.
#[derive(Debug, PartialEq)]
pub(in crate::pmi) struct Malformed;

pub(super) type Result<T> = std::result::Result<T, Malformed>;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::pmi) struct Proc {
    pub namespace: Bytes,
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Info {
    pub key: Bytes,
    pub value: Value,
    pub qualifier: bool,
}

impl Info {
    pub fn new(key: &'static str, value: Value) -> Self {
        Self { key: key.into(), value, qualifier: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Bool(bool),
    U16(u16),
    U32(u32),
    Rank(u32),
    Size(u64),
    /// An integer of any other type.
    Integer(i64),
    Text(Bytes),
    Binary(Bytes),
    Proc(Proc),
    Infos(Vec<Info>),
    /// An environment variable and its value.
    Variable(Bytes, Bytes),
    /// A flag with no value, or a value that we read past but have no use for.
    Undefined,
}

impl Value {
    pub fn text(text: impl Into<Vec<u8>>) -> Self {
        Self::Text(text.into().into())
    }

    pub fn number(&self) -> Option<u64> {
        match *self {
            Self::U16(number) => Some(number.into()),
            Self::U32(number) | Self::Rank(number) => Some(number.into()),
            Self::Size(number) => Some(number),
            Self::Integer(number) => number.try_into().ok(),
            _ => None,
        }
    }
}

pub(super) struct Reader {
    bytes: Bytes,
    encoding: Encoding,
    items_left: u64,
    depth: u8,
}

impl Reader {
    pub fn new(bytes: Bytes, encoding: Encoding) -> Self {
        Self { bytes, encoding, items_left: MAX_ITEMS, depth: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// A single item, after its count.
    pub fn one<T>(&mut self, item: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.signed(4)? == 1 { item(self) } else { Err(Malformed) }
    }

    /// A length and then, unless it is zero, a count and that many items.
    pub fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let length = self.one(Self::size)?;
        if length > 0 && u64::try_from(self.signed(4)?) != Ok(length) {
            return Err(Malformed);
        }
        self.repeat(length, item)
    }

    pub fn repeat<T>(
        &mut self,
        count: u64,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.items_left = self.items_left.checked_sub(count).ok_or(Malformed)?;
        (0..count).map(|_| item(self)).collect()
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.bytes.try_get_u8().or(Err(Malformed))
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        if self.encoding == Encoding::V3 {
            return self.bytes.try_get_uint(width).or(Err(Malformed));
        }
        let mut number = 0;
        for shift in (0..56).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        // The ninth byte has no continuation bit.
        Ok(number | u64::from(self.byte()?) << 56)
    }

    pub fn signed(&mut self, width: usize) -> Result<i64> {
        let number = self.unsigned(width)?;
        let unused = 64 - 8 * width;
        Ok(match self.encoding {
            Encoding::V3 => (number << unused).cast_signed() >> unused,
            Encoding::V41 => (number >> 1).cast_signed() ^ -(number & 1).cast_signed(),
        })
    }

    fn kind(&mut self) -> Result<u16> {
        self.unsigned(2)?.try_into().or(Err(Malformed))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.unsigned(4)?.try_into().or(Err(Malformed))
    }

    /// A `size_t`. Version 3 says first how wide it is.
    pub fn size(&mut self) -> Result<u64> {
        let narrow = self.encoding == Encoding::V3 && self.kind()? == kind::UINT32;
        self.unsigned(if narrow { 4 } else { 8 })
    }

    /// An `int`. Version 3 says first how wide it is.
    pub fn int(&mut self) -> Result<i64> {
        if self.encoding == Encoding::V3 && self.kind()? != kind::INT32 {
            return Err(Malformed);
        }
        self.signed(4)
    }

    fn take(&mut self, length: impl TryInto<usize>) -> Result<Bytes> {
        let length = length.try_into().ok().filter(|&length| length <= self.bytes.len());
        Ok(self.bytes.split_to(length.ok_or(Malformed)?))
    }

    /// A string, without its terminator. A null string reads as an empty one.
    pub fn text(&mut self) -> Result<Bytes> {
        let length = self.signed(4)?;
        let text = self.take(length)?;
        Ok(text.slice(..memchr::memchr(0, &text).unwrap_or(text.len())))
    }

    pub fn binary(&mut self) -> Result<Bytes> {
        let length = self.size()?;
        self.take(length)
    }

    pub fn proc(&mut self) -> Result<Proc> {
        Ok(Proc { namespace: self.text()?, rank: self.u32()? })
    }

    pub fn info(&mut self) -> Result<Info> {
        let (key, flags, kind) = (self.text()?, self.u32()?, self.kind()?);
        Ok(Info { key, value: self.value(kind)?, qualifier: flags & QUALIFIER != 0 })
    }

    fn value(&mut self, kind: u16) -> Result<Value> {
        use kind::*;
        Ok(match kind {
            UNDEFINED => Value::Undefined,
            BOOL => Value::Bool(self.byte()? != 0),
            BYTE | INT8 | UINT8 | PERSISTENCE | POINTER | SCOPE | RANGE => {
                Value::Integer(self.byte()?.into())
            }
            STRING | FLOAT | DOUBLE => Value::Text(self.text()?),
            SIZE => Value::Size(self.size()?),
            PID => {
                let signed = self.kind()? == INT32;
                Value::Integer(if signed { self.signed(4)? } else { self.u32()?.into() })
            }
            INT => Value::Integer(self.int()?),
            UINT => Value::U32(self.size()?.try_into().or(Err(Malformed))?),
            INT16 => Value::Integer(self.signed(2)?),
            INT32 | STATUS => Value::Integer(self.signed(4)?),
            INT64 => Value::Integer(self.signed(8)?),
            UINT16 => Value::U16(self.kind()?),
            UINT32 => Value::U32(self.u32()?),
            UINT64 | TIME => Value::Size(self.unsigned(8)?),
            RANK => Value::Rank(self.u32()?),
            PROC => Value::Proc(self.proc()?),
            BYTE_OBJECT => Value::Binary(self.binary()?),
            COMPRESSED_STRING | COMPRESSED_BYTE_OBJECT => {
                self.binary()?;
                Value::Undefined
            }
            ENVAR => {
                let (name, value, _separator) = (self.text()?, self.text()?, self.byte()?);
                Value::Variable(name, value)
            }
            ARRAY if self.depth < MAX_DEPTH => {
                self.depth += 1;
                let (kind, length) = (self.kind()?, self.size()?);
                let array = if kind == INFO {
                    Value::Infos(self.repeat(length, Self::info)?)
                } else {
                    self.repeat(length, |reader| reader.value(kind).map(drop))?;
                    Value::Undefined
                };
                self.depth -= 1;
                array
            }
            _ => return Err(Malformed),
        })
    }
}

pub(super) struct Writer {
    bytes: Vec<u8>,
    encoding: Encoding,
}

impl Writer {
    pub fn new(encoding: Encoding) -> Self {
        Self { bytes: Vec::new(), encoding }
    }

    /// An empty writer for a buffer that will go inside this one.
    pub fn nested(&self) -> Self {
        Self::new(self.encoding)
    }

    pub fn finish(self) -> Bytes {
        self.bytes.into()
    }

    /// The count before a single item.
    pub fn one(&mut self) -> &mut Self {
        self.i32(1)
    }

    /// What precedes the items of a list.
    pub fn list(&mut self, length: usize) -> &mut Self {
        self.one().size(length as u64);
        if length > 0 { self.i32(length as i32) } else { self }
    }

    /// Bytes that are already encoded.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    fn unsigned(&mut self, mut number: u64, width: usize) -> &mut Self {
        if self.encoding == Encoding::V3 {
            self.bytes.put_uint(number, width);
            return self;
        }
        for _ in 0..8 {
            if number < 0x80 {
                break;
            }
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.raw(&[number as u8])
    }

    fn signed(&mut self, number: i64, width: usize) -> &mut Self {
        let zigzag = (number << 1) ^ (number >> 63);
        let number = if self.encoding == Encoding::V3 { number } else { zigzag };
        self.unsigned(number.cast_unsigned(), width)
    }

    fn kind(&mut self, kind: u16) -> &mut Self {
        self.unsigned(kind.into(), 2)
    }

    pub fn i32(&mut self, number: i32) -> &mut Self {
        self.signed(number.into(), 4)
    }

    pub fn u32(&mut self, number: u32) -> &mut Self {
        self.unsigned(number.into(), 4)
    }

    pub fn size(&mut self, size: u64) -> &mut Self {
        if self.encoding == Encoding::V3 {
            self.kind(kind::UINT64);
        }
        self.unsigned(size, 8)
    }

    pub fn text(&mut self, text: &[u8]) -> &mut Self {
        self.i32(text.len() as i32 + 1).raw(text).raw(&[0])
    }

    pub fn binary(&mut self, bytes: &[u8]) -> &mut Self {
        self.size(bytes.len() as u64).raw(bytes)
    }

    pub fn proc(&mut self, proc: &Proc) -> &mut Self {
        self.text(&proc.namespace).u32(proc.rank)
    }

    pub fn info(&mut self, info: &Info) -> &mut Self {
        self.text(&info.key).u32(if info.qualifier { QUALIFIER } else { 0 }).value(&info.value)
    }

    /// A key and its value as one item, which is how a client is given data to store.
    pub fn entry(&mut self, key: &str, value: &Value) -> &mut Self {
        self.one().text(key.as_bytes()).value(value)
    }

    pub fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Bool(flag) => self.kind(kind::BOOL).raw(&[(*flag).into()]),
            Value::U16(number) => self.kind(kind::UINT16).unsigned((*number).into(), 2),
            Value::U32(number) => self.kind(kind::UINT32).u32(*number),
            Value::Rank(rank) => self.kind(kind::RANK).u32(*rank),
            Value::Size(size) => self.kind(kind::SIZE).size(*size),
            Value::Integer(number) => self.kind(kind::INT64).signed(*number, 8),
            Value::Text(text) => self.kind(kind::STRING).text(text),
            Value::Binary(bytes) => self.kind(kind::BYTE_OBJECT).binary(bytes),
            Value::Proc(proc) => self.kind(kind::PROC).proc(proc),
            Value::Infos(infos) => {
                self.kind(kind::ARRAY).kind(kind::INFO).size(infos.len() as u64);
                infos.iter().fold(self, Self::info)
            }
            Value::Variable(name, value) => self.kind(kind::ENVAR).text(name).text(value).raw(b":"),
            Value::Undefined => self.kind(kind::UNDEFINED),
        }
    }
}

#[cfg(test)]
mod tests;
