//! How a PMIx connection opens, and how messages are delimited on it.

use bytes::{Buf, Bytes, BytesMut};

use super::codec::Encoding;
use crate::pmi::service::Violation;

/// A peer index, a tag, a length and padding.
const HEADER_BYTES: usize = 16;
const MAX_HELLO_BYTES: usize = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 16 << 20;

const SIMPLE_CLIENT: u8 = 0;
/// The kind of buffer in which items do not each carry their type.
const UNDESCRIBED: u8 = 1;

/// Pairs a reply with its request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::pmi) struct Tag(pub u32);

/// The first message on a connection.
pub(super) struct Hello {
    pub namespace: Bytes,
    pub rank: u32,
    /// The major version of the client's library.
    pub major: u32,
    pub encoding: Encoding,
}

impl Hello {
    /// Gives nothing for a tool or any other client that we cannot serve.
    pub fn parse(mut body: Bytes) -> Option<Self> {
        fn text(body: &mut Bytes) -> Option<Bytes> {
            let end = memchr::memchr(0, body)?;
            Some(body.split_to(end + 1).slice(..end))
        }
        // The credential only asserts a user id. The server has already asked the kernel.
        let _security = text(&mut body)?;
        let credential = body.try_get_u32().ok()? as usize;
        body.advance(Some(credential).filter(|&length| length <= body.len())?);
        body.try_get_u8().ok().filter(|&role| role == SIMPLE_CLIENT)?;
        let (namespace, rank) = (text(&mut body)?, body.try_get_u32().ok()?);
        let version = text(&mut body)?;
        let major = str::from_utf8(&version).ok()?.split('.').next()?.parse().ok()?;
        let encoding = match &*text(&mut body)? {
            b"v3" => Encoding::V3,
            b"v41" => Encoding::V41,
            _ => return None,
        };
        body.try_get_u8().ok().filter(|&buffers| buffers == UNDESCRIBED)?;
        Some(Self { namespace, rank, major, encoding })
    }
}

/// Takes the hello off `input`, if all of it is there. Only its length is in host order.
pub(in crate::pmi) fn next_hello(input: &mut BytesMut) -> Result<Option<Bytes>, Violation> {
    Ok(next(input, u32::from_ne_bytes, MAX_HELLO_BYTES)?.map(|(_, body)| body))
}

/// Takes the next message off `input`, if all of it is there.
pub(in crate::pmi) fn next_message(
    input: &mut BytesMut,
) -> Result<Option<(Tag, Bytes)>, Violation> {
    next(input, u32::from_be_bytes, MAX_MESSAGE_BYTES)
}

fn next(
    input: &mut BytesMut,
    length_of: fn([u8; 4]) -> u32,
    limit: usize,
) -> Result<Option<(Tag, Bytes)>, Violation> {
    let &[_, tag, length, _, ..] = input.as_chunks().0 else { return Ok(None) };
    let length = length_of(length) as usize;
    if length > limit {
        return Err(Violation);
    }
    let Some(body) = input.get(HEADER_BYTES..HEADER_BYTES + length) else { return Ok(None) };
    // A copy, so that stored data does not keep the whole input buffer alive.
    let body = Bytes::copy_from_slice(body);
    input.advance(HEADER_BYTES + length);
    Ok(Some((Tag(u32::from_be_bytes(tag)), body)))
}

/// What precedes a message.
pub(in crate::pmi) fn header(tag: Tag, body: &[u8]) -> Bytes {
    [0, tag.0, body.len() as u32, 0].map(u32::to_be_bytes).concat().into()
}
