//! Reads the messages of a request, and charges each to its caller from its first byte.

use std::{io::Read, mem::take, sync::Arc};

use bytes::{Buf, Bytes};
use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::{Charge, Held};
use flate2::read::GzDecoder;
use http_body_util::BodyExt;
use hyper::{Uri, body::Incoming, http::request::Parts};
use tonic::{Code, Status, metadata::AsciiMetadataValue};

use super::{lists, status};
use crate::{
    admission::{Caller, Refusal, Validity},
    host::{Host, SMALL_BYTES},
    plumbing::heavy,
};

/// The header of a gRPC message: a compression flag and the length.
pub const HEADER_BYTES: usize = 5;
/// The memory that an open HTTP/2 stream and its task take.
const STREAM_BYTES: usize = 8 << 10;

pub struct Intake {
    body: Incoming,
    method: Uri,
    takes_gzip: bool,
    host: Arc<Host>,
    caller: Caller,
    validity: Validity,
    /// Bytes that have arrived and are not yet part of `message`.
    unread: Bytes,
    /// The part of the current message that has arrived so far, including its header.
    message: Vec<u8>,
    charge: Charge,
    _stream_charge: Charge,
    /// Set when the current message has been refused: the reason, and how many of its bytes are still to be skipped.
    refused: Option<Box<(Refusal, usize)>>,
}

pub enum Received {
    /// A whole message, decompressed and with its header. The charge includes the memory that decoding it will take.
    Message(Held<Bytes>),
    /// A refused message. The stream can continue after it. `start` is its first few bytes, without the header.
    Refused { refusal: Refusal, start: Vec<u8> },
}

impl Intake {
    pub fn new(
        head: &Parts,
        body: Incoming,
        host: Arc<Host>,
        caller: Caller,
        validity: Validity,
    ) -> Result<Self, Status> {
        let takes_gzip = match head.headers.get("grpc-encoding").map(|name| name.as_bytes()) {
            None | Some(b"identity") => false,
            Some(b"gzip") => true,
            Some(_) => {
                let mut unknown = status(Code::Unimplemented, "UNKNOWN_ENCODING", "the only compression here is gzip");
                unknown.metadata_mut().insert("grpc-accept-encoding", AsciiMetadataValue::from_static("gzip,identity"));
                return Err(unknown);
            }
        };
        let stream_charge = caller.memory().charge(0);
        host.charge_in_transit(&caller, &stream_charge, STREAM_BYTES)?;
        let (charge, method) = (caller.memory().charge(0), head.uri.clone());
        Ok(Self {
            body,
            method,
            takes_gzip,
            host,
            caller,
            validity,
            unread: Bytes::new(),
            message: Vec::new(),
            charge,
            _stream_charge: stream_charge,
            refused: None,
        })
    }

    /// `None` at the end of the request. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Received>, Status> {
        loop {
            if let Some(received) = self.take_unread()? {
                self.validity.check()?;
                return Ok(Some(received));
            }
            // An empty slice would still pin the connection's buffer.
            self.unread = Bytes::new();
            match self.body.frame().await.transpose().map_err(|error| Status::from_error(error.into()))? {
                Some(frame) => self.unread = frame.into_data().unwrap_or_default(),
                None if self.message.is_empty() => return Ok(None),
                None => return Err(Status::internal("the request ended in the middle of a message")),
            }
        }
    }

    /// Reads to the end of a request that should have no more messages.
    pub async fn finish(mut self) {
        while let Some(Ok(_)) = self.body.frame().await {}
    }

    fn take_unread(&mut self) -> Result<Option<Received>, Status> {
        if self.refused.is_none() {
            self.fill_to(HEADER_BYTES);
            let Some(&[_, length @ ..]) = self.message.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
            let whole = HEADER_BYTES + self.within_limit(u32::from_be_bytes(length) as usize)?;
            self.fill_to(whole);
            match self.charge_for(self.message.len()) {
                Ok(()) if self.message.len() < whole => return Ok(None),
                Ok(()) => return self.complete().map(Some),
                Err(refusal) => {
                    self.refused = Some(Box::new((refusal, whole - self.message.len())));
                    self.keep_only_the_start();
                }
            }
        }
        if let Some((_, to_skip)) = self.refused.as_deref_mut() {
            let skipped = self.unread.len().min(*to_skip);
            self.unread.advance(skipped);
            *to_skip -= skipped;
        }
        Ok(self.refused.take_if(|refused| refused.1 == 0).map(|refused| self.refuse(refused.0)))
    }

    fn fill_to(&mut self, length: usize) {
        let wanted = length.saturating_sub(self.message.len()).min(self.unread.len());
        self.message.extend_from_slice(&self.unread.split_to(wanted));
    }

    fn within_limit(&self, bytes: usize) -> Result<usize, Status> {
        let most = self.host.limits.session.message_bytes;
        if bytes <= most {
            return Ok(bytes);
        }
        let limit = Limit::MessageSize(most);
        Err(status(Code::OutOfRange, "LIMIT_EXCEEDED", format!("the message is larger than {limit}")))
    }

    fn charge_for(&self, bytes: usize) -> Result<(), Refusal> {
        self.host.charge_in_transit(&self.caller, &self.charge, bytes)
    }

    fn complete(&mut self) -> Result<Received, Status> {
        let unpacked = match self.message.first() {
            Some(0) => Ok(()),
            Some(1) if self.takes_gzip => heavy::run(self.message.len() * heavy::DEFLATE_RATIO, || self.unpack())?,
            _ => return Err(Status::internal("a message is marked as compressed, but grpc-encoding is not gzip")),
        };
        Ok(match unpacked.and_then(|()| self.weigh()) {
            Ok(bytes) => {
                self.charge.set(0);
                Received::Message(self.caller.memory().hold(take(&mut self.message).into(), bytes))
            }
            Err(refusal) => self.refuse(refusal),
        })
    }

    fn unpack(&mut self) -> Result<Result<(), Refusal>, Status> {
        let packed = std::mem::replace(&mut self.message, vec![0; HEADER_BYTES]);
        let mut gzip = GzDecoder::new(&packed[HEADER_BYTES..]);
        let damaged = |error| Status::internal(format!("a message is not valid gzip: {error}"));
        while gzip.by_ref().take(MIB as u64).read_to_end(&mut self.message).map_err(damaged)? > 0 {
            let length = self.within_limit(self.message.len() - HEADER_BYTES)? as u32;
            self.message[1..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
            if let Err(refusal) = self.charge_for(packed.len() + self.message.len()) {
                return Ok(Err(refusal));
            }
        }
        Ok(Ok(()))
    }

    fn weigh(&self) -> Result<usize, Refusal> {
        let mut bytes = self.message.len();
        if bytes > SMALL_BYTES {
            bytes += heavy::run(bytes, || lists::decoding_cost(self.method.path(), &self.message[HEADER_BYTES..]))?;
        }
        self.charge_for(bytes).map(|()| bytes)
    }

    fn keep_only_the_start(&mut self) {
        const START_BYTES: usize = 512;
        self.message.truncate(START_BYTES);
        self.message.shrink_to_fit();
        self.charge.set(0);
    }

    fn refuse(&mut self, refusal: Refusal) -> Received {
        self.keep_only_the_start();
        Received::Refused { refusal, start: take(&mut self.message).split_off(HEADER_BYTES) }
    }
}
